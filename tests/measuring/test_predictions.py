import csv
import io

import pytest

from keras_janus.evaluation.predictions import as_text


@pytest.mark.parametrize("name", ["a;=1+1;.jpg", 'a; "@x', "a\t-1", "a,b\n+1", " =1", "a,=1"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_no_cell_is_a_formula_however_the_file_is_split(name, delimiter):
    text = io.StringIO()
    csv.writer(text).writerow([0, as_text(name)])
    rows = csv.reader(io.StringIO(text.getvalue()), delimiter=delimiter)
    assert not [cell for row in rows for cell in row if cell.lstrip(' "')[:1] in tuple("=+-@")]
    assert as_text(name).replace("'", "") == name


def test_a_plain_name_stays():
    assert as_text("a-b; c, -d.jpg") == "a-b; c, -d.jpg"
