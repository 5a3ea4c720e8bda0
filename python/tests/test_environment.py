"""Ranks and addresses that come from a launcher's variables."""

import pytest

import rankstore

ALLOCATION = {"SLURM_PROCID": 0, "SLURM_NTASKS": 1}


def test_mpirun_inside_a_one_task_allocation_gathers_both_ranks(python, url_of):
    code = """
import sys, rankstore
print(rankstore.Group(rankstore.open(sys.argv[1]), "g").all_gather(sys.argv[2]))
"""
    url, job = url_of("tcp"), {**ALLOCATION, "OMPI_COMM_WORLD_SIZE": 2}
    ranks = [python(code, url, rank, **job, OMPI_COMM_WORLD_RANK=rank) for rank in range(2)]
    assert [rank.finish() for rank in ranks] == [["[b'0', b'1']"]] * 2


def test_an_init_method_takes_its_rank_from_slurm_or_mpi_and_rank_0_hosts(python, port):
    code = """
import os, sys, torch.distributed as dist, rankstore.torch
for rank, size in ("SLURM_PROCID", "SLURM_NTASKS"), ("PMI_RANK", "PMI_SIZE"):
    os.environ.update({"SLURM_PROCID": "0", "SLURM_NTASKS": "1", rank: sys.argv[1], size: "2"})
    dist.init_process_group("gloo", init_method="rankstore+env://")
    print("place", dist.get_rank(), dist.get_world_size())
    dist.barrier()
    dist.destroy_process_group()
"""
    ranks = [python(code, rank, MASTER_ADDR="127.0.0.1", MASTER_PORT=port) for rank in range(2)]
    for number, rank in enumerate(ranks):
        assert [line for line in rank.finish() if "place" in line] == [f"place {number} 2"] * 2


def test_a_plain_env_handle_says_why_nobody_hosts(monkeypatch, port):
    for name, value in {**ALLOCATION, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(rankstore.UnreachableError, match="RANK is not set"):
        rankstore.open("env://", timeout=0)
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(rankstore.UnreachableError) as raised:
        rankstore.open("env://", timeout=0)
    assert "RANK" not in str(raised.value)


def test_a_port_that_kubernetes_set_is_shown_with_its_cause(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", "tcp://127.0.0.1:29500")
    complaint = 'MASTER_PORT is "tcp://127.0.0.1:29500".*Kubernetes.*service named master'
    with pytest.raises(rankstore.BadUrlError, match=complaint):
        rankstore.open("env://")
