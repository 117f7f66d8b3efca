"""A few cases of the fuzzer for each format."""

from audit.fuzzing import run_case, write_datasets


def test_damage_gives_a_verdict_or_a_clear_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    specs = {}
    cases = [(name, seed) for name in write_datasets() for seed in (1, 2)]
    refused = [case for case in cases if run_case(*case, specs)]
    assert len(refused) > len(cases) / 2
