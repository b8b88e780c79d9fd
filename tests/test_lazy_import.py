"""`import vlkernels` leaves torch alone until a name needs it."""

import vlkernels
from tests.support.processes import run_python
from vlkernels.cli.workload import write_sample_video


def test_the_lazy_names_are_the_public_ones():
    lazy = {name: module for module, names in vlkernels._MODULES.items() for name in names}
    assert {name: f"vlkernels.{lazy[name]}" for name in lazy} == {
        name: getattr(vlkernels, name).__module__ for name in vlkernels.__all__
    }


def test_the_first_use_may_be_inside_a_whole_graph():
    run_python("""
        import sys
        import vlkernels as vlk

        assert set(vlk.__all__) <= set(dir(vlk)) and not hasattr(vlk, "nothing")
        assert "torch" not in sys.modules
        import torch

        q, mask = torch.randn(5, 2, 16), vlk.Mask.causal([2, 3])
        assert "vlkernels.ops.attention" not in sys.modules
        compiled = torch.compile(lambda q: vlk.attention(q, q, q, mask), fullgraph=True, backend="eager")(q)
        from vlkernels import *

        assert torch.equal(compiled, attention(q, q, q, mask))
    """)


def test_importing_after_torch_registers_the_ops_of_saved_programs():
    assert "vlkernels.attention_forward vlkernels.pack_frames" in run_python(
        "import torch, vlkernels; print(torch.ops.vlkernels.attention_forward, torch.ops.vlkernels.pack_frames)"
    )


def test_the_quick_commands_import_no_torch(tmp_path):
    video = write_sample_video(tmp_path / "clip.mp4", 4)
    run_python(f"""
        import contextlib, sys
        from vlkernels.cli.main import main

        assert main(["plan", "--model", "8B", "--video", "{video}"]) == main(["plugin-path", "swift"]) == 0
        for flag in ("--help", "--version"):
            with contextlib.suppress(SystemExit):
                main([flag])
        assert not {{"torch", "transformers"}} & set(sys.modules)
    """)
