import numpy as np
import pytest
import torch

import pathalg as pa
from pathalg.arguments import choose, flag, optional_flag, real, whole_number


@pytest.mark.parametrize("three", [3, np.int64(3), np.uint8(3), np.array(3), torch.tensor(3)])
def test_numbers_come_back_as_plain_python(three):
    assert (repr(whole_number("top", three, 1, 5)), repr(real("size", three, 0))) == ("3", "3.0")


@pytest.mark.parametrize("value", [True, np.True_, 3.0, "3", 0, 6, None, torch.tensor([3]), torch.tensor(3.0)])
def test_what_is_no_whole_number_in_range_is_refused(value):
    with pytest.raises(pa.PathalgError, match="give a whole number from 1 to 5"):
        whole_number("top", value, 1, 5)


@pytest.mark.parametrize("value", [True, "3", 0, float("nan"), float("inf"), None, np.ones(2)])
def test_what_is_no_real_number_in_range_is_refused(value):
    with pytest.raises(pa.PathalgError, match="give a finite number above 0"):
        real("size", value, 0)


def test_a_flag_is_a_boolean_or_0_or_1():
    assert all(flag("prove", value) is True for value in (True, 1, np.True_, np.int8(1), torch.tensor(True)))
    assert all(optional_flag("bos", value) is False for value in (False, 0, np.False_, torch.tensor(0)))
    assert optional_flag("bos", None) is None


@pytest.mark.parametrize("value", ["false", "", 2, 0.5, None, [False], np.array([True, False])])
def test_a_flag_that_could_be_misread_is_refused(value):
    with pytest.raises(pa.PathalgError, match=r"prove is .*: give True or False"):
        flag("prove", value)


def test_a_choice_comes_back_as_plain_text():
    assert type(choose("rule", np.str_("gate"), ["frozen", "gate"])) is str
