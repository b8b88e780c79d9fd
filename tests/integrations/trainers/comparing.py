def differences(got, wanted):
    """Each tensor's largest error, over the largest value in it or a hundredth of the largest in any."""
    floor = max(value.abs().max() for value in wanted.values()) / 100
    assert floor > 0
    errors = {}
    for name, value in wanted.items():
        theirs = got[name] if got[name].shape == value.shape else got[name].mT  # checkpoints transpose the experts
        errors[name] = ((theirs - value).abs().max() / value.abs().max().clamp(min=floor)).item()
    return errors


def assert_small(errors, record_property):
    record_property("error", max(errors.values()))
    large = {name: error for name, error in errors.items() if not error < 1e-4}
    assert not large, f"{len(large)} of {len(errors)} are over 1e-4: {sorted(large.items())}"
