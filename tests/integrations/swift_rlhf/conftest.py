"""Name these files to ms-swift's own Python: see `.ci/trainers`. They run apart from Megatron's stand-ins."""

import pytest

from tests.support import ranks

collect_ignore_glob = ["test_*.py"]


def pytest_collection_finish(session):
    if modules := {item.module.__name__ for item in session.items if item.module.__package__ == __package__}:
        ranks.preload("tests.conftest", *sorted(modules))


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    from tests.integrations.swift_rlhf.runs import save_files

    return save_files(tmp_path_factory.mktemp("swift-rlhf"))
