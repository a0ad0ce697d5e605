"""Compares what DDP's all-reduce is estimated to add to a step with what others measured. It needs no GPU and no torch.

published.csv has the steps of float32 jobs with a fixed batch on each GPU. `base_ms` is the step on one GPU.

- lambda: lambdal/deeplearning-benchmark at aa5addb6, from its logs and pytorch/pytorch-train-{throughput,bs}-fp32.csv.
  Its script exported NCCL_P2P_DISABLE=1 from 2022-10-16 to 2023-02-06, so `p2p_disabled` is inferred from a log's date.
  Its BERT runs under Apex's DDP.
- lambda-2022: the same two files at 67a9bb51.
- pytorch: pytorch/pytorch at 9b26ab7b, benchmarks/distributed/ddp/README.md.
- huggingface: huggingface/transformers at 488ecb9b, docs/source/en/perf_train_gpu_many.mdx. It ran on TITAN RTX, for
  which the 2080 Ti stands in, and `base_ms` is its step on two GPUs with NVLink.

`use` is "fitted" for rows that set a constant, "seen" for those that were known by then, and otherwise "unseen".
"""

import csv
import statistics
from collections import defaultdict
from pathlib import Path

from dpdoctor.hardware.gpus import MODELS
from dpdoctor.hardware.links import LINKS, THROUGH_HOST, Links

_BACKWARD_SHARE = 0.6


def rows() -> list[dict[str, str]]:
    return list(csv.DictReader(Path(__file__).with_name("published.csv").read_text(encoding="utf-8").splitlines()))


def links_of(row: dict[str, str]) -> Links:
    return Links(MODELS[row["gpu"]], LINKS[row["link"]], nccl_p2p_disabled=row["p2p_disabled"] == "1")


def added_ms(row: dict[str, str]) -> float:
    size, backward = 4e6 * float(row["million_parameters"]), _BACKWARD_SHARE * float(row["base_ms"]) / 1000
    return 1000 * links_of(row).gradient_all_reduce(size, int(row["gpus"]), backward)[1]


def factor_off(row: dict[str, str]) -> float:
    """Return how far the measured step on one GPU plus the estimate is from the measured step on several."""
    ratio = (float(row["base_ms"]) + added_ms(row)) / float(row["step_ms"])
    return max(ratio, 1 / ratio)


def main() -> None:
    groups, added = defaultdict(list), []
    for row in rows():
        link, measured = links_of(row).nccl_link, float(row["step_ms"]) - float(row["base_ms"])
        groups[row["use"], "through the host" if link in THROUGH_HOST.values() else link.name].append(factor_off(row))
        if row["use"] == "unseen" and link in THROUGH_HOST.values():
            added.append(max(added_ms(row) / measured, measured / added_ms(row)))
        print(
            f"{row['model']:10} on {row['gpus']} x {row['gpu']:12} {link.name:22} {row['use']:6} "
            f"adds {added_ms(row):4.0f} ms, measured {measured:4.0f} ms; the step is off by {factor_off(row):.2f}x"
        )
    for (use, link), factors in sorted(groups.items()):
        print(
            f"{use}, {link}: {len(factors)} rows, median {statistics.median(factors):.2f}x, worst {max(factors):.2f}x"
        )
    print(f"the added time, unseen, through the host: median {statistics.median(added):.1f}x, worst {max(added):.1f}x")


if __name__ == "__main__":
    main()
