import pickle

import pytest

from onecopy import errors
from onecopy.errors import OnecopyError, PassOption

KINDS = [kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, OnecopyError)]


@pytest.mark.parametrize("kind", KINDS)
def test_an_error_keeps_its_remedy_through_pickle(kind):
    remedy = PassOption("on_error", "substitute", "to go on")
    error = pickle.loads(pickle.dumps(kind("it broke.", remedy=remedy)))
    assert (type(error), error.problem, error.remedy) == (kind, "it broke.", remedy)
    assert str(error) == "it broke. Pass on_error='substitute' to go on."


@pytest.mark.parametrize("kind", KINDS)
def test_an_error_can_be_rebuilt_from_its_text_as_dataloader_does(kind):
    error = kind(str(kind("it broke.", remedy="Mend it.")))
    assert (str(error), error.problem, error.remedy) == ("it broke. Mend it.", "it broke. Mend it.", None)


def test_an_option_is_spelled_as_a_flag_for_the_command_line():
    assert (
        PassOption("on_error", "substitute", "to go on").as_flag() == "Pass --on-error substitute to go on."
    )
    assert PassOption("allow_empty", True, "to go on").as_flag() == "Pass --allow-empty to go on."
