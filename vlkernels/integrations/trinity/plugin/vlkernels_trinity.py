"""For Trinity-RFT's `--plugin-dir`."""

from pathlib import Path

import trinity

# Trinity copies each plugin into its own package, and runs that copy in later jobs that name no folder.
if Path(__file__).resolve().parent != Path(trinity.__file__).resolve().parent / "plugins":
    try:
        from vlkernels.integrations.trinity.install import install

        install()
    except Exception as error:
        raise SystemExit(str(error)) from error  # Trinity would log it and train without us
