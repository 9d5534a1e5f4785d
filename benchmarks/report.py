"""The benchmark's figures as a Markdown table and as a chart."""

import statistics

HEADER = (
    "| Workload | dtype | Kernels | tdsl, ms | torch eager | torch.compile | JAX "
    "| Speed-up | Target | Share of limit |\n"
    "|---|---|--:|--:|--:|--:|--:|--:|--:|--:|"
)


def met(row):
    """A row within reach of the machine's limit has nothing left to gain."""
    return row["ratio"] >= row["target"] or row["share_of_limit"] >= 0.85


def line(row):
    def milliseconds(*names):
        best = min((row["seconds"][name] for name in names if name in row["seconds"]), default=None)
        return "" if best is None else f"{best * 1e3:.3g}" if best < 0.9 else f"{best * 1e3:.0f}"

    forms = ("tdsl",), ("eager",), ("compile", "max-autotune"), ("jax",)
    cells = [row["name"], row["dtype"], row["kernels"], *(milliseconds(*names) for names in forms)]
    cells += [f"**{row['ratio']:.2f}**", f"{row['target']:g}{'' if met(row) else ' missed'}"]
    return f"| {' | '.join(map(str, cells))} | {row['share_of_limit']:.0%} {row['limit']} |"


def summary(rows):
    for dtype in dict.fromkeys(row["dtype"] for row in rows):
        own = [row for row in rows if row["dtype"] == dtype]
        mean, worst = (
            statistics.geometric_mean(row["ratio"] for row in own),
            min(own, key=lambda row: row["ratio"]),
        )
        yield (
            f"{dtype}: geometric mean {mean:.2f}; least {worst['ratio']:.2f} ({worst['name']}); "
            f"{sum(map(met, own))} of {len(own)} rows meet their own target"
        )
    for row in rows:
        yield from (
            f"{row['name']}, {row['dtype']}: {name} left out: {why}" for name, why in row["left_out"].items()
        )


def plot(rows, hardware, path):
    from matplotlib.figure import Figure

    names, dtypes = (list(dict.fromkeys(row[key] for row in rows)) for key in ("name", "dtype"))
    figure = Figure(figsize=(8, 1.2 + 0.32 * len(names)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(dtypes)
    for number, dtype in enumerate(dtypes):
        own = [row for row in rows if row["dtype"] == dtype]
        places = [names.index(row["name"]) - 0.4 + (number + 0.5) * height for row in own]
        axes.barh(places, [row["ratio"] - 1 for row in own], height, left=1, label=dtype)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.set(xlabel="the fastest peer's time over tdsl's", title=hardware)
    axes.legend()
    figure.savefig(path, dpi=100)
