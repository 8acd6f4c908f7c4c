import gzip
import json

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest

from curverl.tasks import dataset
from curverl.tasks.settings import ColumnSettings
from curverl.tasks.sources import read_hub
from curverl.tasks.tables import read_file
from tests.helpers import write_lines

ROWS = [{"problem": "Half of 1?", "answer": "1/2"}, {"problem": "é?", "answer": "007"}]


def load(source, **settings):
    return dataset.load(str(source), ColumnSettings(**settings))


def golds(source, **settings):
    return [problem.gold for problem in load(source, **settings).problems]


def folder_of(path, names):
    """Each file's one gold is its name."""
    for name in names.split():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        write_lines(path / name, [{"problem": "Q", "answer": name}])
    return path


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    return datasets


@pytest.mark.parametrize(
    ("names", "split", "chosen"),
    [
        ("test.jsonl train_greatest.jsonl contest.jsonl", "test", "test.jsonl"),
        ("train.jsonl test_unrestrained.jsonl ._train.jsonl", None, "train.jsonl"),
        ("test.jsonl train_without_test.jsonl", "test", "test.jsonl"),
        ("myTrainSet.jsonl training.jsonl test.jsonl", None, "myTrainSet.jsonl training.jsonl"),
        ("part-0.jsonl part-1.jsonl dataset_info.json", None, "part-0.jsonl part-1.jsonl"),
        ("data/train-00000.jsonl data/test-00000.jsonl", None, "data/train-00000.jsonl"),
        ("train/0.jsonl test/0.jsonl test/1.jsonl", "test", "test/0.jsonl test/1.jsonl"),
        ("only.jsonl old/train.jsonl", None, "only.jsonl"),
    ],
)
def test_a_folder_gives_the_files_of_its_split(tmp_path, names, split, chosen):
    assert golds(folder_of(tmp_path, names), split=split) == chosen.split()


@pytest.mark.parametrize(
    ("names", "split", "message"),
    [
        ("test.jsonl dev.jsonl", None, "no 'train' file .*dev.jsonl, test.jsonl"),
        ("part-0.jsonl part-1.jsonl", "test", "no 'test' file"),
        ("plain/train.jsonl hinted/train.jsonl", None, r"several folders \(hinted, plain\)"),
    ],
)
def test_a_folder_that_leaves_doubt_is_refused(tmp_path, names, split, message):
    with pytest.raises(ValueError, match=message):
        load(folder_of(tmp_path, names), split=split)


def test_a_pattern_gives_its_files_and_is_named_after_their_folder(tmp_path):
    folder_of(tmp_path, "set/b.jsonl set/a.jsonl set/c.json set/[a].json")
    assert golds(tmp_path / "set/*.jsonl") == ["set/a.jsonl", "set/b.jsonl"]
    assert load(tmp_path / "set/*.jsonl").name == "set"
    assert golds(tmp_path / "set/[a].json") == ["set/[a].json"]
    with pytest.raises(ValueError, match="no data file matches"):
        load(tmp_path / "set/*.csv")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("sums.jsonl.gz", "\n".join(map(json.dumps, ROWS))),
        ("sums.json.gz", json.dumps(ROWS)),
        ("sums.CSV.GZ", "\ufeffproblem,answer\r\nHalf of 1?,1/2\r\né?,007"),
    ],
)
def test_gzipped_text_is_read_and_a_cut_one_named(tmp_path, name, text):
    (path := tmp_path / name).write_bytes(packed := gzip.compress(text.encode()))
    assert (golds(path), load(path).name) == (["1/2", "007"], "sums")
    for damaged in packed[:-12], text.encode():
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"{name} is not a whole gzip file"):
            load(path)


@pytest.mark.parametrize(
    ("name", "writer"), [("a.parquet", pyarrow.parquet.ParquetWriter), ("a.arrow", pyarrow.ipc.new_file)]
)
def test_narrow_floats_and_bytes_are_read_as_written(tmp_path, name, writer):
    narrow = pyarrow.float32()
    columns = {
        "bytes": pyarrow.array([b"12"]),
        "image": pyarrow.array([b"\xff"]),
        "narrow": pyarrow.array([1.234567], narrow),
        "wide": pyarrow.array([0.10000000149011612]),
        "inner": pyarrow.array([{"golds": [0.3, None]}], pyarrow.struct({"golds": pyarrow.list_(narrow)})),
    }
    table = pyarrow.table(columns)
    with writer(tmp_path / name, table.schema) as file:
        file.write(table)
    ((_, row),) = read_file(tmp_path / name, bool)
    assert list(row.values()) == ["12", b"\xff", 1.234567, 0.10000000149011612, {"golds": [0.3, None]}]


def test_what_datasets_saves_is_read(datasets, tmp_path):
    features = datasets.Features({"problem": datasets.Value("string"), "answer": datasets.Value("float32")})
    train, test = (datasets.Dataset.from_dict({"problem": ["Q"], "answer": [x]}, features) for x in (0.1, 0.7))
    datasets.DatasetDict({"train": train, "test": test}).save_to_disk(saved := tmp_path / "saved")
    (file,) = saved.glob("test/*.arrow")
    assert golds(saved) == ["0.1"]
    assert golds(saved, split="test") == golds(saved / "test") == golds(file) == ["0.7"]
    with pytest.raises(ValueError, match="one of train, test"):
        load(saved, split="dev")
    file.write_bytes(file.read_bytes()[:300])
    for source, message in (saved, "save it again"), (file, "not a readable Arrow file"):
        with pytest.raises(ValueError, match=message):
            load(source)


@pytest.mark.parametrize("given", ["", ":plian"])
def test_a_hub_sets_configurations_are_listed(datasets, tmp_path, given):
    folder = folder_of(tmp_path / "set", "plain/train.jsonl hinted/train.jsonl")
    configs = [{"config_name": name, "data_files": f"{name}/train.jsonl"} for name in ("plain", "hinted")]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    with pytest.raises(ValueError, match=r"They are (plain, hinted|hinted, plain)"):
        read_hub(f"{folder}{given}", None, "train")
    assert [row["answer"] for row in read_hub(f"{folder}:hinted", None, "train")] == ["hinted/train.jsonl"]


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("problem;answer\na;2\nb;-0,75\nc;4,5", "line 3: '-0,75' in the column 'answer' may have a decimal comma"),
        ("problem;answer\na;2,125", "read as thousands"),
        ("problem\tanswer\na\t2,5", "read as a list"),
        ("problem\tanswer\na\t2,125", None),
        ("problem;answer\na;2, 5", None),
        ('problem,answer\na,"2,5"', "read as a list"),
    ],
)
def test_what_may_be_a_decimal_comma_is_warned_of_once(tmp_path, caplog, text, warning):
    (tmp_path / "a.csv").write_text(text)
    load(tmp_path / "a.csv")
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


def test_an_export_does_not_replace_a_file_that_it_reads(cli, tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path := tmp_path / "train.parquet")
    assert "other than one being read" in cli("data", tmp_path, "--to-verl", path).err
    assert pyarrow.parquet.read_table(path).to_pylist() == ROWS
