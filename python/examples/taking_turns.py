"""Two models take turns on a GPU that has room for one. Each keeps its weights, and its captured graph."""

import time

import torch

import cupool

GIB = 2**30
WIDTH, LAYERS = 4096, 16


class Model:
    """1 GiB of weights, and a graph that runs them. All of that has its name as a tag."""

    def __init__(self, name):
        self.name = name
        with cupool.region(name), torch.no_grad():
            layers = [torch.nn.Linear(WIDTH, WIDTH, device="cuda") for _ in range(LAYERS)]
            self.network = torch.nn.Sequential(*layers)
            self.request = torch.zeros(8, WIDTH, device="cuda")
            self.network(self.request)  # A capture cannot start cuBLAS.
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.answer = self.network(self.request)

    def ask(self, request):
        self.request.copy_(request)
        self.graph.replay()
        return self.answer.clone()  # The copy has no tag, and so stays awake.


def main():
    cupool.torch.install(max_pool_size=3 * GIB // 2)
    request = torch.randn(8, WIDTH, device="cuda")
    first_answers = {}
    for name in ("writer", "judge"):
        model = Model(name)
        first_answers[model] = model.ask(request)
        cupool.sleep(name)

    for _ in range(3):
        for model, expected in first_answers.items():
            start = time.perf_counter()
            cupool.wake(model.name, keep_backups=True)
            same = torch.equal(model.ask(request), expected)
            cupool.sleep(model.name)
            took, left = 1000 * (time.perf_counter() - start), cupool.statistics().reserved_bytes >> 20
            answer = "the same answer" if same else "ANOTHER ANSWER"
            print(f"{model.name}: {answer} in {took:.0f} ms, leaving {left} MiB on the GPU")


if __name__ == "__main__":
    main()
