from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from pipe.models.registry import load_model
from pipe.program.ops import Add, Value
from pipe.program.program import Segment


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.tuples(st.integers(1, 100), st.integers(0, 99), st.integers(0, 99)), min_size=1, max_size=20)
)
def test_values_that_are_needed_together_never_overlap(steps):
    values = [Value(0, 40), Value(1, 3)]
    lives = {value: [0, 0] for value in values}
    ops = []
    for step, (width, *picks) in enumerate(steps):
        x, y = (values[pick % len(values)] for pick in picks)
        values.append(Value(len(values), width))
        ops.append(Add(values[-1], x, y, 1.0))
        lives[values[-1]] = [step, step]
        lives[x][1] = lives[y][1] = step
    outputs = (values[len(values) // 2], values[-1])
    for value in outputs:
        lives[value][1] = len(steps)
    layout = Segment(tuple(values[:2]), tuple(ops), outputs).layout
    at = layout.offsets
    assert all(at[value] + value.width <= layout.width for value in values)
    for a, b in combinations(values, 2):
        if lives[b][0] <= lives[a][1]:
            assert at[a] + a.width <= at[b] or at[b] + b.width <= at[a]


def test_a_frame_does_not_grow_with_the_number_of_layers(moe):
    model = load_model(moe)
    widths = [model.record(range(count)).body.layout.width for count in (1, 4)]
    assert widths[1] <= widths[0] + model.width
