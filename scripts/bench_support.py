"""What the benchmark scripts share."""

from tvm_sparse_ext.reference import compare


def check(model, reference, inputs):
    """Nothing is timed until it gives TensorFlow's answer."""
    ours, theirs = model(inputs), reference(inputs)
    for name, expected in theirs.items():
        matches, detail = compare(ours[name], expected)
        if not matches:
            raise SystemExit(f"{name} differs from TensorFlow: {detail}")
    return ours


def print_table(header, rows):
    """As Markdown, a row as soon as it is measured."""
    print(f"\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
