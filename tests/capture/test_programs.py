"""Random programs convert to a file that is right, or are refused."""

import programs


def test_random_programs_are_never_wrong_and_seldom_refused(tmp_path):
    # `outcome` itself raises for a wrong file.
    outcomes = [programs.outcome(seed, tmp_path) for seed in range(12)]
    assert outcomes.count("right") >= 11, set(outcomes)
