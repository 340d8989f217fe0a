// Conjugate gradients on a tridiagonal system, written as with an array library: each operation returns a new
// vector. The scalars stay on the GPU, so the CPU runs ahead between the tests for convergence.
#include "kit.cuh"

namespace cupool::programs::solve {

using vector = array<double>;

constexpr unsigned steps_between_tests = 10;
constexpr unsigned most_steps = 200;

template <class Element>
vector tabulate(const worker& self, unsigned size, Element element) {
  vector result{self, size};
  launch(self.stream, size, [=, to = result.data()] __device__(unsigned i) { to[i] = element(i); });
  return result;
}

vector times_matrix(const worker& self, const vector& v) {
  return tabulate(self, v.size(), [x = v.data(), n = v.size()] __device__(unsigned i) -> double {
    return 2.2 * x[i] - (i > 0 ? x[i - 1] : 0) - (i + 1 < n ? x[i + 1] : 0);
  });
}

vector dot(const worker& self, const vector& left, const vector& right) {
  return sum(
      self, tabulate(self, left.size(), [a = left.data(), b = right.data()] __device__(unsigned i) -> double {
        return a[i] * b[i];
      }));
}

/// `base + sign * above / below * direction`, where the middle two are scalars.
vector step(const worker& self, const vector& base, double sign, const vector& above, const vector& below,
            const vector& direction) {
  return tabulate(self, base.size(),
                  [sign, base = base.data(), above = above.data(), below = below.data(),
                   direction = direction.data()] __device__(unsigned i) -> double {
                    return base[i] + sign * *above / *below * direction[i];
                  });
}

void solve_one(const worker& self, unsigned size) {
  const vector truth = tabulate(
      self, size, [size] __device__(unsigned i) -> double { return scramble(i + size) % 1000 / 1000.0; });
  vector x{self, size};
  x.set_bytes(0);
  vector residual = times_matrix(self, truth), direction = times_matrix(self, truth);
  vector norm = dot(self, residual, residual);
  for (unsigned steps = 1; steps <= most_steps; ++steps) {
    const vector image = times_matrix(self, direction);
    const vector curvature = dot(self, direction, image);
    x = step(self, x, 1, norm, curvature, direction);
    residual = step(self, residual, -1, norm, curvature, image);
    vector next_norm = dot(self, residual, residual);
    direction = step(self, residual, 1, next_norm, norm, direction);
    norm = std::move(next_norm);
    if (steps % steps_between_tests == 0 && read(self, norm.data()) < 1e-14 * size) break;
  }
  const vector error = step(self, x, -1, norm, norm, truth);
  require_result(read(self, dot(self, error, error).data()) < 1e-12 * size);
}

}  // namespace cupool::programs::solve

cupool::programs::job cupool::programs::solver(unsigned unknowns, unsigned systems) {
  return [=](const worker& self) {
    std::mt19937 random{self.seed};
    for (unsigned done = 0; done < systems; ++done)
      solve::solve_one(self, draw_size(random, unknowns / 2, unknowns * 2));
  };
}
