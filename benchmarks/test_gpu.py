"""The GPU command's handling of its stages. CI also runs the stages themselves, at tiny sizes."""

import json
import sys
import time

from benchmarks.gpu import REPORT, Stage, run_stages, stages


def test_a_stage_that_crashes_or_hangs_loses_no_results(tmp_path):
    def stage(name, ending, ends_by=120):
        write = f"json.dump(dict(rows=[1]), open('{tmp_path / name}.json', 'w'))"
        code = f"import json, os, time; {write}; print('begun', flush=True); {ending}"
        return Stage(name, [sys.executable, "-c", code], ends_by)

    (tmp_path / "absent.json").write_text('{"rows": ["of an earlier run"]}')
    chosen = [
        stage("hangs", "time.sleep(600)", 2),
        stage("crashes", "os.abort()"),
        Stage("absent", None, 120),
        stage("last", ""),
    ]
    run_stages(chosen, tmp_path, smoke=False, start=time.monotonic())
    report = json.loads((tmp_path / REPORT).read_text())
    assert [stage["status"] for stage in report.values()] == ["ran out of time", "failed", "absent", "passed"]
    assert [stage["is_fault"] for stage in report.values()] == [True, True, False, False]
    assert [report[name].get("rows") for name in ("crashes", "absent", "last")] == [[1], None, [1]]
    assert report["crashes"]["log"] == "begun\n"


def test_the_headline_comes_first_and_all_ends_within_nine_minutes(tmp_path):
    names, deadlines = zip(*((stage.name, stage.ends_by) for stage in stages(tmp_path, smoke=False)), strict=True)
    assert (names[:3], names[-1]) == (("correctness", "group", "update"), "flex")
    assert list(deadlines) == sorted(deadlines)
    assert deadlines[-1] < 540
