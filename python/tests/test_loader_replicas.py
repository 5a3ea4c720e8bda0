import json
import sys
from pathlib import Path

from support import reserve_port

import rankstore

SCRIPT = Path(__file__).with_name("replicated_train.py")


def test_processes_of_one_data_rank_get_the_same_batches_also_on_a_used_store(spawn, url_of):
    url, runs = url_of("tcp"), []
    for _ in range(2):
        with reserve_port() as (_, port):
            place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": 4}
            job = [spawn(sys.executable, SCRIPT, url, RANK=rank, **place) for rank in range(4)]
            found = [json.loads(process.finish()[0]) for process in job]
        for kind in "shuffled", "weighted", "stream":
            assert found[0][kind] == found[1][kind] != found[2][kind] == found[3][kind]
            numbers = sorted(int(n) for n in sum(found[0][kind] + found[2][kind], []))
            assert len(numbers) == 24 and (numbers == list(range(24))) == (kind != "weighted")
        assert [own["one of each"] for own in found[::2]] == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]
        assert "differ in the loader 'odd'" in found[3]["error"]
        assert "keeps its order in spite of in_order=False" in job[0].errors()
        runs.append({key.split("/")[3] for key in rankstore.open(url).list_keys("loader/")})
    assert len(runs[0]) == len(runs[1]) == 1 and runs[0] != runs[1]
