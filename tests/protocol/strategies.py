"""Bodies with the protocol's names and any values."""

from hypothesis import strategies as st

from tprank.protocol.requests import Generate

scalars = (
    st.none()
    | st.booleans()
    | st.integers(-2, 400)
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text(max_size=8)
    | st.binary(max_size=4)
)
keys = (
    st.sampled_from(["role", "content", "type", "text", "tool_calls", "1", "-1"])
    | st.integers(0, 9)
    | st.binary(max_size=2)
)
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3), max_leaves=6
)
names = st.sampled_from([*Generate.model_fields, "continuation", "ids", "text", "op"])
bases = st.sampled_from(
    [
        {"op": "generate", "prompt": "a", "max_tokens": 3},
        {"op": "generate", "messages": [{"role": "user", "content": "a"}], "max_tokens": 3},
        {"op": "score", "prompt": "abc"},
        {"op": "tokenize"},
        {"op": "detokenize"},
    ]
)
bodies = st.builds(dict.__or__, bases, st.dictionaries(names, values, min_size=1, max_size=2))
