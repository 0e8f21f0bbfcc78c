"""The programs in docs/examples/."""

import re
from pathlib import Path

import pytest
import torch
from movielens import Rating, RatingsError, read_ratings
from recommender import auc, generated_ratings

from oprack.testing.processes import run_python

ROOT = Path(__file__).parents[2]
RATINGS = [Rating(196, 242, 3, 881250949), Rating(22, 377, 4.5, 878887116)]


def run_example(name, *arguments):
    return run_python(ROOT / "docs" / "examples" / name, *arguments)


def test_demo():
    done = run_example("demo.py")
    assert "All the wheels agree" in done.stdout, done.stderr


def test_moe_layer():
    done = run_example("moe_layer.py")
    hopper = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9
    assert "agrees with PyTorch" + ", in a CUDA graph" * hopper in done.stdout, done.stderr


@pytest.mark.parametrize("source", ["generated", "file"])
def test_recommender_learns_as_its_twin_does(device, source, tmp_path):
    arguments = ["--device", device]
    if source == "file":
        arguments.append(tmp_path / "ratings.dat")
        arguments[-1].write_text(
            "".join("{}::{}::{}::{}\n".format(*r) for r in generated_ratings())
        )
    done = run_example("recommender.py", *arguments)
    assert done.returncode == 0, done.stderr
    ours, twin = map(float, re.findall(r"AUC (\S+),", done.stdout))
    assert ours >= 0.75
    assert abs(ours - twin) <= 0.002
    served = re.findall(r"(\w+) tables: +(\d+) kB, held-out AUC (\S+)", done.stdout)
    sizes, scores = ({row[0]: float(row[i]) for row in served} for i in (1, 2))
    assert scores["FP32"] == ours and abs(scores["INT8"] - ours) <= 0.001
    assert sizes["INT2"] <= sizes["INT4"] < sizes["INT8"] < sizes["FP32"] / 2


def test_recommender_refuses_too_few_ratings_in_one_line(tmp_path):
    (tmp_path / "u.data").write_text("1\t2\t3\t4\n")
    done = run_example("recommender.py", tmp_path / "u.data")
    assert (done.returncode, done.stderr) == (
        1,
        "error: 1 ratings are too few; training needs 50\n",
    )


def test_auc():
    # Of the four pairs, two are right, one is tied and one is wrong.
    assert auc(torch.tensor([0.9, 0.2, 0.2, 0.5]), torch.tensor([1, 1, 0, 0])) == 2.5 / 4


@pytest.mark.parametrize(
    "text",
    [
        "196\t242\t3\t881250949\n22\t377\t4.5\t878887116\n",
        "196::242::3::881250949\n22::377::4.5::878887116",
        "userId,movieId,rating,timestamp\n196,242,3.0,881250949\n22,377,4.5,878887116\n",
        "user_id:token\titem_id:token\trating:float\ttimestamp:float\n"
        "196\t242\t3\t881250949\n22\t377\t4.5\t878887116\n",
        '\ufeff"196","242","3","881250949"\r\n\r\n22, 377, 4.5, 878887116\r\n,,,\r\n',
        ",MovieID,UserID,Timestamp,Rating\n0,242.0,196.0,881250949,3\n1,377,22,878887116,4.5\n",
    ],
    ids=["u.data", "ratings.dat", "ratings.csv", "recbole", "spreadsheet", "reordered"],
)
def test_ratings_formats(text, tmp_path):
    (tmp_path / "ratings").write_bytes(text.encode())
    assert read_ratings(tmp_path / "ratings") == RATINGS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no ratings"),
        (b"userId,movieId,tag,timestamp\n1,2,funny,3\n", "line 1: the header has 0 rating columns"),
        (b"1::Toy Story (1995)::Animation\n", "line 1: found 3 of 4 fields"),
        (b"1;2;3;4\n", "line 1: found 1 of 4 fields"),
        (b"1,2,3,4\n1,2,x,4\n", "line 2: the rating 'x' is not a number"),
        (b"1,2,3,4\n1,2,nan,4\n", "line 2: the rating 'nan' is not a number"),
        (b"1.5,2,3,4\n", "1.5 and 2 are not a user id and an item id"),
        (b"1,2,881250949,3\n", "is not a rating of 0.5 to 5"),
        (b"PK\x03\x04\xff\xfe", "not UTF-8 text"),
        (None, "cannot read"),
    ],
)
def test_other_files_get_a_clear_error(content, message, tmp_path):
    if content is not None:
        (tmp_path / "ratings").write_bytes(content)
    with pytest.raises(RatingsError, match=message):
        read_ratings(tmp_path / "ratings")
