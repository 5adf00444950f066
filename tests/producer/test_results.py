from encoderq import Entity, Label, Ranked, SparseVector
from encoderq.tasks import read_reply


def read(task, **result):
    result = {"truncated": [False], "newer": 1, **result}
    return read_reply(task, {"status": "ok", "model": "m", "revision": "r", "result": result})


def test_results_are_typed_and_pass_over_fields_of_newer_workers():
    item = {"score": 0.5, "label": "a", "index": 1, "end": 3, "start": 2, "newer": 1}
    assert read("rerank", ranking=[item]).ranking == [Ranked(1, 0.5)]
    assert read("classify", labels=[[item]]).labels == [[Label("a", 0.5)]]
    assert read("tag", entities=[[item], []]).entities == [[Entity("a", 2, 3, 0.5)], []]
    sparse = read("embed_sparse", vectors=[{"values": [0.5], "indices": [7]}])
    assert (sparse.vectors, sparse.truncated) == ([SparseVector([7], [0.5])], [False])


def test_a_task_of_a_newer_worker_gives_its_map():
    assert read("newer")["newer"] == 1
