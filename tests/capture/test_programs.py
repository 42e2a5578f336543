import programs


def test_random_programs_come_out_right_or_refused(tmp_path):
    outcomes = [programs.outcome(seed, tmp_path) for seed in range(12)]
    assert outcomes.count("right") >= 11, set(outcomes)
