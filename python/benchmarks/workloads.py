"""The jobs that the benchmark times, and that the tests compare between allocators.

Each takes `full` (false for a small model), sets itself up from fixed seeds and returns its step: a function
that does the next piece of work and returns what it computed. Weights are random, so nothing is downloaded.
"""

import random


def seeded_torch():
    import torch

    torch.manual_seed(0)
    # cuDNN's attention compiles a plan for each new length, which would drown everything else.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch, random.Random(0)


def learn_from(loss, optimizer):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return [loss.detach()]


def train(full):
    """AdamW steps of GPT-2 in mixed precision, each with another sequence length."""
    torch, lengths = seeded_torch()
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config() if full else GPT2Config(n_layer=2, n_embd=256, n_head=4)
    with torch.device("cuda"):
        model = GPT2LMHeadModel(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step():
        tokens = torch.randint(
            config.vocab_size, (8 if full else 2, lengths.randint(64, 1024)), device="cuda"
        )
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        return [*learn_from(loss, optimizer), model.transformer.wpe.weight.detach()]

    return step


def generate(full):
    """Greedy batches of 16 tokens from a Llama, each with another batch size and prompt length."""
    torch, sizes = seeded_torch()
    from transformers import LlamaConfig, LlamaForCausalLM

    width, layers = (2048, 8) if full else (256, 2)
    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        eos_token_id=None,
        pad_token_id=0,
    )
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        model = LlamaForCausalLM(config).eval()
    torch.set_default_dtype(torch.float32)

    def step():
        shape = sizes.randint(4, 32), sizes.randint(32, 1024)
        prompts = torch.randint(1, config.vocab_size, shape, device="cuda")
        output = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=16,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return [output.sequences, output.logits[-1]]

    return step


def classify(full):
    """SGD steps of ResNet-50 in mixed precision, each with another batch size."""
    torch, sizes = seeded_torch()
    from transformers import ResNetConfig, ResNetForImageClassification

    with torch.device("cuda"):
        model = ResNetForImageClassification(ResNetConfig(num_labels=1000)).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step():
        batch = 16 * sizes.randint(2, 8) if full else 2
        images = torch.randn(batch, 3, 224, 224, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(images, labels=torch.randint(1000, (batch,), device="cuda")).loss
        return learn_from(loss, optimizer)

    return step


def translate(full):
    """AdamW steps of T5-small, each with other lengths. A side stream uploads its batches."""
    torch, lengths = seeded_torch()
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(decoder_start_token_id=0, num_layers=6 if full else 1)
    with torch.device("cuda"):
        model = T5ForConditionalGeneration(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    uploads = torch.cuda.Stream()
    corpus = torch.randint(1, config.vocab_size, (512, 16 if full else 2)).pin_memory()

    def upload(length):
        with torch.cuda.stream(uploads):
            tokens = corpus[:length].to("cuda", non_blocking=True).T.contiguous()
        torch.cuda.current_stream().wait_stream(uploads)
        tokens.record_stream(torch.cuda.current_stream())
        return tokens

    def step():
        source, target = upload(lengths.randint(32, 512)), upload(lengths.randint(16, 256))
        return learn_from(model(source, labels=target, use_cache=False).loss, optimizer)

    return step


def graph(full):
    """A whole training step of a transformer encoder, captured once and replayed on new data."""
    torch, _ = seeded_torch()
    width, layers = (768, 6) if full else (256, 2)
    with torch.device("cuda"):
        model = torch.nn.Sequential(
            *(torch.nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(layers))
        )
        inputs = torch.randn(16 if full else 4, 512, width)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, capturable=True)

    def learn():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = torch.nn.functional.mse_loss(model(inputs), inputs.roll(1, 1))
        loss.backward()
        optimizer.step()
        return loss.detach()

    warm_up = torch.cuda.Stream()
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        for _ in range(3):
            learn()
        optimizer.zero_grad()
    torch.cuda.current_stream().wait_stream(warm_up)

    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        loss = learn()

    def step(_keep_alive=optimizer):
        inputs.copy_(torch.randn_like(inputs))
        captured.replay()
        return [loss, model[0].linear1.weight.detach()]

    return step


def graph_pool(full):
    """One graph of a perceptron for each of 32 batch sizes, captured into one pool from the smallest up."""
    torch, _ = seeded_torch()
    with torch.device("cuda"):
        model = torch.nn.Sequential(torch.nn.Linear(1024, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 1))
        inputs = torch.randn(32 * (256 if full else 16), 1024)
    pool, graphs, outputs = torch.cuda.graph_pool_handle(), [], []
    with torch.no_grad():
        model(inputs[:1])
        for part in range(1, 33):
            graphs.append(torch.cuda.CUDAGraph())
            with torch.cuda.graph(graphs[-1], pool=pool):
                outputs.append(model(inputs[: len(inputs) * part // 32]).sum())

    def step(_keep_alive=(model, inputs)):
        for captured in graphs:
            captured.replay()
        return outputs

    return step


def pinned(full):
    """Batches of 65 MiB are pinned and uploaded, four under way, and each loss is read back."""
    torch, _ = seeded_torch()
    batch = torch.ones(65 << (20 if full else 10), dtype=torch.uint8)

    def step():
        staged = [batch.pin_memory() for _ in range(4)]
        return [tensor.cuda(non_blocking=True).max().item() for tensor in staged]

    return step


def churn(empty):
    sizes = random.Random(0)
    plan = [(sizes.randrange(200), int(2 ** sizes.uniform(8, 22))) for _ in range(1000)]
    live = [None] * 200

    def step():
        for slot, size in plan:
            live[slot] = empty(size)
        return []

    return step


def torch_empty(full):
    """Nothing but 1,000 tensors made and freed, from 256 B to 4 MiB."""
    torch, _ = seeded_torch()
    model = torch.empty(0, dtype=torch.uint8, device="cuda")
    return churn(model.new_empty)


def cupy_empty(full):
    """Nothing but 1,000 arrays made and freed, from 256 B to 4 MiB."""
    import cupy

    return churn(lambda size: cupy.empty(size, cupy.uint8))


def repeated_cupy_array(size):
    import cupy

    def step():
        for _ in range(1000):
            cupy.empty(size, cupy.uint8)
        return []

    return step


def cupy_small(full):
    """One array of 4 KiB, made and freed 1,000 times."""
    return repeated_cupy_array(2**12)


def cupy_large(full):
    """The same with 256 MiB, which is more than a stream may keep without an event."""
    return repeated_cupy_array(2**28)


def sort_fft(full):
    """One CuPy stream uploads and sorts while another transforms the previous result, at changing lengths."""
    import cupy
    import numpy

    lengths = random.Random(0)
    data = numpy.random.default_rng(0).random(1 << (22 if full else 20), numpy.float32)
    sorting, transforming = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    with sorting:
        previous = cupy.sort(cupy.asarray(data))

    def step():
        nonlocal previous
        transforming.wait_event(sorting.record())
        with transforming:
            spectrum = cupy.fft.rfft(previous)
        with sorting:
            ordered = cupy.sort(cupy.asarray(data[: len(data) >> lengths.randrange(4)]))
        sorting.wait_event(transforming.record())  # `previous` is about to be freed there.
        previous = ordered
        return [ordered, spectrum]

    return step


TORCH = {
    job.__name__: job
    for job in (train, generate, classify, translate, graph, graph_pool, pinned, torch_empty)
}
# What a workload needs of Transformers, which is slow to import.
MODELS = {
    "train": "GPT2LMHeadModel",
    "generate": "LlamaForCausalLM",
    "classify": "ResNetForImageClassification",
    "translate": "T5ForConditionalGeneration",
}
CUPY = {job.__name__: job for job in (sort_fft, cupy_empty, cupy_small, cupy_large)}
