"""`fuseline inspect`: what a saved model takes, gives and needs. It runs none of the model's code."""

from collections.abc import Iterator

from fuseline.runtime.saved import manifest


def describe(folder: str, with_plans: bool) -> str:
    lines = _lines(folder, with_plans)
    return "\n".join("".join(letter if letter.isprintable() else "?" for letter in line) for line in lines)


def _lines(given: str, with_plans: bool) -> Iterator[str]:
    described = manifest.read(folder := manifest.folder_of(given))
    yield f"Saved in format {described['format']}, for {', '.join(described['cpus'])}"
    yield "Inputs"
    for tensor in described["inputs"]:
        yield f"  {tensor['name']}: {tensor['dtype']}[{', '.join(tensor['shape'])}]"
    for parameter in described["parameters"]:
        if "constant" in parameter["tree"]:
            yield f"  {parameter['name']} = {parameter['tree']['constant']!r}, fixed"
    yield "Outputs"
    for at, tensor in enumerate(described["outputs"]):
        yield f"  {at}: {tensor['dtype']}[{', '.join(tensor['shape'])}]"
    if described["sizes"]:
        yield "Sizes"
    for name, (least, greatest) in described["sizes"].items():
        yield f"  {name}: {least} {'or more' if greatest is None else f'to {greatest}'}"
    for at, variant in enumerate(described["variants"]):
        counts = (f"{count} kernels for {cpu}" for cpu, count in variant["kernels"].items())
        yield f"Variant {at}: {', '.join(counts)}"
        yield from (f"  if {condition}" for condition in variant["conditions"])
        if all(variant["paths"]):
            yield f"  if {' or '.join(' and '.join(path) for path in variant['paths'])}"
        for cpu, plan in variant["plans"].items() if with_plans else ():
            yield from (f"  {line}" for line in f"for {cpu}, {plan}".splitlines())
    yield "Files"
    for name, size in described["files"].items():
        manifest.whole_file(folder, described, name)
        yield f"  {name}: {size:,} bytes"
