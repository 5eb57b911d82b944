from tests.settings.reference import PAGE, up_to_date_page


def test_the_reference_is_in_step_with_the_models():
    assert PAGE.read_text() == up_to_date_page(), "run `python -m tests.settings.reference`"
