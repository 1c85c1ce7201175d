"""Files of labels, as people and their tools save them."""

from pathlib import Path

import numpy as np
import pytest

from jitquant import QuantizationError
from jitquant.cli._label_files import read_labels

ARRAY = ["x.npy"]
PHOTOS = ["val/cat/1.jpg", "val/cat/2.jpg", "val/dog/10.jpg"]


def read(content, files=ARRAY):
    Path("y.csv").write_text(content, "utf-8", newline="")
    return read_labels(Path("y.csv"), [Path(file) for file in files]).tolist()


@pytest.mark.parametrize(
    "content",
    [
        "3\n0\n12",
        "\ufeff3\r\n0\r\n12\r\n\r\n  \r\n",
        "3 0  12",
        "3, 0,\n12,\n",
        "label 3 0 12",
        "label\n3;0;12",
        "[3, 0, 12]",
        '[\n\t"3",\n\t"0",\n\t"12"\n]',
        "[[ 3]\n [ 0]\n [12]]",
        "class-id\n3\n0\n12",
        "true class of the photo\n3\n0\n12",
        "# label\n3.0e+00\n0.0e+00\n1.2e+01",
        "#label\n3\n0\n12",
        "# Exported: 2024-09-27\n# by hand\ndigit\n3\n0\n12",
        'Test set\n""\n"Label "\n"3"\n"0"\n"12"',
        "sep=,\nlabel,\n3,\n0,\n12,\n,\n",
        ",label\n0,3\n1,0\n2,12",
        "# id,label\n7,3\n8,0\n9,12",
        "id class_id\n7 3\n8 0\n9 12",
        'label,remarks\n3,"a, b\nc"\n0\n12,d',
        "category;target;score\ndog;3;0,5\ncat;0;0,7\nowl;12;0,1",
        "y\tpredicted_label\tlabel\n1\t1\t3\n1\t1\t0\n\t\t\n1\t1\t12",
        "a.jpg 3\nb.jpg 0\nc.jpg 12",
    ],
)
@pytest.mark.filterwarnings("error")
def test_lists_and_tables(content):
    assert read(content) == [3, 0, 12]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('label\n""\n3', "line 2 of y.csv has an empty cell"),
        ('3\n""', "line 2 of y.csv has an empty cell"),
        ("3,,0", "line 1 of y.csv has an empty cell"),
        ("3\t\t0", "line 1 of y.csv has an empty cell"),
        ("id,label\n1,3\n2,\n3,0", "line 3 of y.csv has an empty cell"),
        ("label,id\n,1\n3,2", "line 2 of y.csv has an empty cell"),
        ("a.jpg,\nb.jpg,3", "line 1 of y.csv has an empty cell"),
        ("maybe 3\n0\n7", "line 1 of y.csv has 'maybe'"),
        ("NA\n3", "line 1 of y.csv has 'NA'"),
        ("[null, 3]", "line 1 of y.csv has 'null'"),
        ("3\n#N/A\n0", "line 2 of y.csv has '#N/A'"),
        ("label\nNaN\n3", "line 2 of y.csv has 'NaN'"),
        ("3\n-1", "line 2 of y.csv has '-1'"),
        ("3\n0.5", "line 2 of y.csv has '0.5'"),
        ("3\n1e30", "line 2 of y.csv has '1e30'"),
        ("3\nlabel\n0", "line 2 of y.csv has 'label'"),
        ("file,label\na.jpg,cat\nb.jpg,dog", "line 2 of y.csv has 'cat'"),
        ("id,label\n1,3,0", "line 2 of y.csv has 3 cells"),
        ("id,fold\n1,3", "the columns 'id', 'fold': give the one with class numbers the heading 'label'"),
        ("class,target\n1,3", "the heading 'label'"),
        ("0 tench\n1 goldfish", "no heading"),
        ("label\n", "holds no labels"),
        ("", "holds no labels"),
    ],
)
def test_what_is_no_label_is_named(content, cause):
    with pytest.raises(QuantizationError, match=cause):
        read(content)


def test_a_blank_line_between_labels_is_warned_of():
    with pytest.warns(UserWarning, match=r"line 3 of y\.csv has no label"):
        assert read("label\n3\n\n0\n") == [3, 0]


@pytest.mark.parametrize(
    "content",
    [
        "file,label\n10.jpg,12\n1.jpg,3\n2.jpg,0\nunused.jpg,\nTotal,15",
        "dog/10.jpg 12\ndog/1.jpg 5\ncat/1.jpg 3\ncat/2.jpg 0",
        "digit;path\n0;C:\\data\\cat\\2.JPEG\n3;C:\\data\\cat\\1.JPEG\n12;C:\\data\\dog\\10.JPEG",
        ",id,fold,label\n0,10,1,12\n1,2,2,0\n2,1,2,3",
        "label,remarks\n3,new\n0,new\n12,old",
    ],
)
def test_a_table_that_names_files_is_matched_by_name(content):
    assert read(content, PHOTOS) == [3, 0, 12]


def test_each_window_gets_the_label_of_its_file():
    assert read("b.wav,1\na.wav,2", ["a.wav", "a.wav", "b.wav"]) == [2, 2, 1]


@pytest.mark.parametrize(
    ("content", "files", "cause"),
    [
        ("1.jpg,3\n2.jpg,0\n11.jpg,1", PHOTOS, r"no row for val/dog/10\.jpg"),
        ("a.jpg,3\nb.jpg,0\nc.jpg,1", PHOTOS, r"no row for val/cat/1\.jpg"),
        ("1.jpg,3\n1.jpg,0", ["1.jpg"], "lines 1 and 2 of y.csv could both be for 1.jpg"),
        ("1.jpg,3\n2.jpg,0", ["a/1.jpg", "b/1.jpg"], "line 1 of y.csv could be for a/1.jpg or b/1.jpg"),
    ],
)
def test_names_that_do_not_fit_the_inputs(content, files, cause):
    with pytest.raises(QuantizationError, match=cause):
        read(content, files)


def test_a_wrong_item_of_an_array_is_named():
    np.save("y.npy", [3, np.nan])
    with pytest.raises(QuantizationError, match="item 1 is nan"):
        read_labels(Path("y.npy"), [])
