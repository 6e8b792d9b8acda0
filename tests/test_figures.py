from tools.lib import figures


def test_no_two_agents_share_a_colour_and_ours_keep_theirs():
    many = figures.colours(["nfdrl_atari", "c51_atari", *map(str, range(60))])
    assert len(set(many.values())) == 62
    for name in "nfdrl_atari.py", "NFDRL":
        assert figures.colours([name, "another"])[name] == many["nfdrl_atari"]
