"""Our arithmetic against megatron-core's own."""

import math

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from orchestrator.planning.layout import Layout
from orchestrator.planning.megatron.pipeline import (
    check_stages,
    derive_stages,
    format_stages,
    parse_stages,
)
from orchestrator.planning.megatron.software import core_version

pytestmark = pytest.mark.skipif(not core_version(), reason="megatron-core is not installed")
SIZES = st.integers(1, 4)


@st.composite
def layouts(draw):
    tp, cp, pp, ep, etp, repeats = (draw(SIZES) for _ in range(6))
    return Layout(pp * math.lcm(tp * cp, etp * ep) * repeats, tp, cp, pp, ep, etp)


@given(layouts())
def test_groups_equal_those_of_megatrons_rank_generator(layout):
    from megatron.core.parallel_state import RankGenerator

    def generator(**sizes):
        return RankGenerator(pp=layout.pp, order="tp-cp-ep-dp-pp", **sizes)

    dense = generator(tp=layout.tp, cp=layout.cp, ep=1, dp=layout.dense_dp)
    expert = generator(tp=layout.etp, cp=1, ep=layout.ep, dp=layout.expert_dp)
    theirs = {axis: dense.get_ranks(axis) for axis in ("tp", "cp", "dp", "pp")}
    theirs |= {
        "etp": expert.get_ranks("tp"),
        "ep": expert.get_ranks("ep"),
        "expert_dp": expert.get_ranks("dp"),
    }
    for axis, groups in theirs.items():
        assert layout.groups(axis) == groups
        assert [layout.coordinates(rank)[axis] for rank in groups[-1]] == list(
            range(len(groups[-1]))
        )


@given(layouts(), st.integers(1, 16))
def test_tensor_groups_stay_on_a_node_and_expert_groups_too_when_they_fit(layout, node_size):
    assume(math.lcm(layout.tp, layout.etp) <= node_size)
    nodes = layout.nodes(node_size)

    def spans(axis):
        return any(len({nodes[rank] for rank in group}) > 1 for group in layout.groups(axis))

    assert max(map(nodes.count, nodes)) <= node_size
    assert not spans("tp")
    assert not spans("etp")
    assert not spans("ep") or math.lcm(layout.tp, layout.etp * layout.ep) > node_size


def megatrons(text, pp):
    from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout

    return PipelineParallelLayerLayout(text, pp)


@given(st.integers(1, 70), SIZES, SIZES, st.integers(0, 2))
def test_derived_layouts_are_valid_for_megatron_and_even(layers, pp, interleave, mtp):
    assume(pp * interleave <= layers and (pp > 1 or interleave == 1))
    stages = derive_stages(layers, pp * interleave, mtp)
    check_stages(stages, layers, pp, mtp)
    megatrons(format_stages(stages), pp).validate_layer_layout(layers, mtp)
    assert parse_stages(format_stages(stages)) == stages
    assert max(s.count("t") for s in stages) - min(s.count("t") for s in stages) <= 1


@given(
    st.lists(st.sampled_from(["E", "t", "m", "L", "|", ",", "t*3", "(t|)*2", "(tm)*2", "t*0"])).map(
        "".join
    )
)
def test_strings_are_read_as_megatron_reads_them(text):
    letters = {"embedding": "E", "decoder": "t", "mtp": "m", "loss": "L"}
    theirs = megatrons(text, 1).layout[0]
    assert parse_stages(text) == tuple(
        "".join(letters[kind.name] for kind in stage) for stage in theirs
    )


@pytest.mark.parametrize("text", ["Et*|L", "E(t|L", "Ex|L", "E(tttt)*9999L"])
def test_unreadable_strings(text):
    with pytest.raises(ValueError):
        parse_stages(text)
