"""A few cases of the fuzzer for each format."""

from dataset_checks.fuzzing import run_case, write_datasets_with_specs


def test_damage_gives_a_verdict_or_a_clear_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    specs = write_datasets_with_specs()
    cases = [(name, seed, spec) for name, spec in specs.items() for seed in (1, 2)]
    refused = [case for case in cases if run_case(*case)]
    assert len(refused) > len(cases) / 2
