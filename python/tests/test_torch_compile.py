"""`torch.compile`, whose CUDA graphs share one pool and rewind it to earlier states."""

import copy
import os

import pytest

from both import ORDINARY, on_both, own_path, pool_of, same_on_both

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu("triton")


def start_compiler(folder):
    """Gives the compiler an empty cache, one thread and little to search."""
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(own_path(folder)), TORCHINDUCTOR_COMPILE_THREADS="1")
    from torch._inductor import config

    config.test_configs.max_mm_configs = 2
    torch.manual_seed(0)


def counter(name):
    from torch._dynamo.utils import counters

    return counters["inductor"][name]


def graph_trees():
    from torch._inductor import cudagraph_trees

    return cudagraph_trees.get_manager(0, create_if_none_exists=False)


def count_graphs():
    trees = graph_trees()
    return sum(1 + root.num_descendants() for root in trees.get_roots()) if trees else 0


@pytest.mark.parametrize(
    ("mode", "graphs", "tunes"),
    [
        ("default", 0, False),
        ("reduce-overhead", 1, False),
        ("max-autotune", 1, True),
        ("max-autotune-no-cudagraphs", 0, True),
    ],
)
@same_on_both
def test_every_mode_gives_the_eager_results(mode, graphs, tunes, tmp_path):
    def layer(inputs, weights):
        return torch.relu(inputs @ weights) + 1

    start_compiler(tmp_path)
    compiled, totals = torch.compile(layer, mode=mode), []
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        # Small whole numbers, so that every kernel gives the same bits.
        inputs, weights = (torch.randint(-2, 3, (64, 64), device="cuda").half() for _ in range(2))
        result = compiled(inputs, weights)
        assert torch.equal(result, layer(inputs, weights))
        totals.append(result.float().sum().item())
    assert count_graphs() == graphs
    assert (pool_of(result) != ORDINARY) == (graphs > 0)
    assert (counter("select_algorithm_autotune") > 0) == tunes
    return totals


def test_training_in_graphs_follows_eager_training(tmp_path):
    def train(model, batch):
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
        for _ in range(6):
            torch.compiler.cudagraph_mark_step_begin()
            loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    def scenario():
        start_compiler(tmp_path)
        layers = torch.nn.Linear(64, 128, bias=False), torch.nn.ReLU(), torch.nn.Linear(128, 8, bias=False)
        eager, batch = torch.nn.Sequential(*layers).cuda(), torch.randn(32, 64, device="cuda")
        compiled = torch.compile(copy.deepcopy(eager), mode="reduce-overhead")
        losses = train(compiled, batch)
        assert losses == pytest.approx(train(eager, batch), rel=1e-3)
        assert losses[-1] < losses[0]
        assert counter("cudagraph_skips") == 0
        assert count_graphs() >= 2, "one forward and one backward"
        return losses, count_graphs()

    (stock_losses, stock_graphs), (losses, graphs) = on_both(scenario)
    assert losses == pytest.approx(stock_losses, rel=1e-4)
    assert graphs == stock_graphs


@same_on_both
def test_a_branch_recorded_after_a_replay_leaves_the_trunks_tensors_intact(tmp_path):
    def route(inputs):
        trunk = inputs * 2
        if trunk[0] > 0:  # Depends on the data, and so breaks the graph.
            return trunk, trunk + 1
        return trunk, trunk.flip(0) * 3

    start_compiler(tmp_path)
    compiled = torch.compile(route, mode="reduce-overhead")
    ramp = torch.arange(1, 2**20, dtype=torch.int32, device="cuda")
    for factor in (1, 2, 3, -1, -2, -3, 4, -4, 5, -5):
        torch.compiler.cudagraph_mark_step_begin()
        inputs = ramp * factor
        assert all(map(torch.equal, compiled(inputs), route(inputs)))
    assert counter("cudagraph_skips") == 0
    assert count_graphs() >= 3
    assert graph_trees().debug_checkpointing_counter >= 2, "once to warm the branch up, and once to record it"
    return count_graphs(), graph_trees().debug_checkpointing_counter


@pytest.mark.gpu("transformers")
@same_on_both
def test_generating_with_a_static_cache_gives_the_tokens_of_a_dynamic_one(tmp_path):
    start_compiler(tmp_path)
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=128,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=1,
        initializer_range=0.2,
        eos_token_id=None,
        pad_token_id=0,
    )
    model = LlamaForCausalLM(config).eval().cuda()
    prompts = torch.randint(1, config.vocab_size, (2, 8)).cuda()
    options = {"attention_mask": torch.ones_like(prompts), "max_new_tokens": 8, "do_sample": False}
    tokens = model.generate(prompts, cache_implementation="static", **options).tolist()
    assert count_graphs() >= 1
    assert tokens == model.generate(prompts, **options).tolist()
    return tokens, count_graphs()
