"""The file for ms-swift's `--external_plugins`."""

from vlkernels.integrations.swift.install import install

install()
