"""Each query's nearest point, with no matrix of distances, checked against eager PyTorch in float64."""

import sys
import warnings

import torch

import gemmsmith as gs


def nearest(queries, points):
    """The index of each query's nearest point, and its distance."""
    norms = points.float().square().sum(-1)

    def closest(acc):
        partial = norms - 2 * acc  # a query's own norm is the same for every point
        return partial.argmin(-1), partial.amin(-1)

    index, partial = gs.linear(queries, points, closest)
    return index, (partial + queries.float().square().sum(-1)).clamp(min=0).sqrt()


def main():
    warnings.simplefilter("error", gs.FusionWarning)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    count, known, width = (16384, 100_000, 128) if device == "cuda" else (300, 2000, 64)
    torch.manual_seed(0)
    queries, points = (torch.randn(rows, width, device=device).bfloat16() for rows in (count, known))

    index, distance = nearest(queries, points)

    some = slice(None, None, count // 300)
    distances = torch.cdist(queries[some].double(), points.double())
    least = distances.amin(-1)
    # Of two points that tie to six digits, either will do.
    chosen = distances.gather(-1, index[some, None])[:, 0]
    error = float(torch.maximum((chosen / least - 1).abs(), (distance[some] / least - 1).abs()).max())
    print(f"{count} queries among {known} points of width {width}, in bf16 on {device}")
    print(f"A matrix of their fp32 distances would take {4 * count * known / 2**20:,.0f} MiB")
    print(f"Largest relative error in {len(least)} queries' distances, against float64: {error:.1e}")
    if not error < 1e-5:
        sys.exit("WRONG: some query has a nearer point, or another distance.")
    print("OK")


if __name__ == "__main__":
    main()
