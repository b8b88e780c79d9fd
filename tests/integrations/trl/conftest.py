"""Name these files to TRL's own Python: see `.ci/trainers`."""

import pytest

from tests.support import ranks

collect_ignore_glob = ["test_*.py"]


def pytest_collection_finish(session):
    if modules := {item.module.__name__ for item in session.items if item.module.__package__ == __package__}:
        ranks.preload("tests.conftest", *sorted(modules))


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    from tests.integrations.trl.runs import save_files

    return save_files(tmp_path_factory.mktemp("trl"))
