// Breadth-first search of a random graph. The frontier grows from one vertex to a large part of them.
#include <algorithm>
#include <future>

#include "kit.cuh"

namespace cupool::programs::search {

using list = array<unsigned>;
using total = unsigned long long;

constexpr unsigned unseen = ~0U;
constexpr unsigned sources = 16;

struct graph {
  unsigned vertices;
  std::shared_ptr<unsigned> first_edge, targets;
  std::vector<total> checksums;  ///< Of the depths from each of the first vertices.
};

__host__ __device__ inline total term(unsigned vertex, unsigned depth) {
  return total{scramble(vertex)} * (depth + 1);
}

total search_on_cpu(const std::vector<unsigned>& first_edge, const std::vector<unsigned>& targets,
                    unsigned source) {
  std::vector<unsigned> depth(first_edge.size() - 1, unseen), queue{source};
  depth[source] = 0;
  total checksum = 0;
  for (std::size_t next = 0; next < queue.size(); ++next) {
    const unsigned from = queue[next];
    checksum += term(from, depth[from]);
    for (unsigned edge = first_edge[from]; edge < first_edge[from + 1]; ++edge) {
      if (depth[targets[edge]] != unseen) continue;
      depth[targets[edge]] = depth[from] + 1;
      queue.push_back(targets[edge]);
    }
  }
  return checksum;
}

graph make_graph(unsigned vertices) {
  std::mt19937 random{1};
  std::vector<unsigned> first_edge(vertices + 1);
  for (unsigned from = 0; from < vertices; ++from)
    first_edge[from + 1] = first_edge[from] + 1 + random() % 15;
  std::vector<unsigned> targets(first_edge.back());
  std::generate(targets.begin(), targets.end(), [&] { return random() % vertices; });
  std::vector<std::future<total>> searches(sources);
  for (unsigned source = 0; source < sources; ++source)
    searches[source] = std::async([&, source] { return search_on_cpu(first_edge, targets, source); });
  graph made{vertices, resident(first_edge), resident(targets), {}};
  for (std::future<total>& one : searches) made.checksums.push_back(one.get());
  return made;
}

list neighbours_of(const worker& self, const graph& input, const list& frontier) {
  const unsigned* const first_edge = input.first_edge.get();
  const list degrees{self, frontier.size()};
  launch(self.stream, frontier.size(),
         [=, from = frontier.data(), to = degrees.data()] __device__(unsigned i) {
           to[i] = first_edge[from[i] + 1] - first_edge[from[i]];
         });
  const auto ends = ends_of(self, degrees);
  list found{self, ends.second};
  launch(self.stream, frontier.size(),
         [=, from = frontier.data(), ends = ends.first.data(), targets = input.targets.get(),
          to = found.data()] __device__(unsigned i) {
           unsigned place = ends[i];
           for (unsigned edge = first_edge[from[i]]; edge < first_edge[from[i] + 1]; ++edge)
             to[--place] = targets[edge];
         });
  return found;
}

/// Gives those that had no depth yet, once each.
list visit(const worker& self, const list& candidates, unsigned* depths, unsigned depth) {
  const list is_new{self, candidates.size()};
  launch(self.stream, candidates.size(),
         [=, from = candidates.data(), to = is_new.data()] __device__(unsigned i) {
           to[i] = atomicCAS(&depths[from[i]], unseen, depth) == unseen ? 1 : 0;
         });
  const auto ends = ends_of(self, is_new);
  list frontier{self, ends.second};
  launch(self.stream, candidates.size(),
         [from = candidates.data(), is_new = is_new.data(), ends = ends.first.data(),
          to = frontier.data()] __device__(unsigned i) {
           if (is_new[i] != 0) to[ends[i] - 1] = from[i];
         });
  return frontier;
}

void search_from(const worker& self, const graph& input, unsigned source) {
  const list depths{self, input.vertices};
  depths.set_bytes(0xff);
  list frontier{self, 1};
  launch(self.stream, 1, [source, depths = depths.data(), to = frontier.data()] __device__(unsigned) {
    depths[*to = source] = 0;
  });
  for (unsigned depth = 1; frontier.size() != 0; ++depth)
    frontier = visit(self, neighbours_of(self, input, frontier), depths.data(), depth);

  const array<total> terms{self, input.vertices};
  launch(self.stream, input.vertices,
         [depths = depths.data(), to = terms.data()] __device__(unsigned vertex) {
           to[vertex] = term(vertex, depths[vertex]);
         });
  require_result(read(self, sum(self, terms).data()) == input.checksums[source]);
}

}  // namespace cupool::programs::search

cupool::programs::job cupool::programs::graph_search(unsigned vertices, unsigned searches) {
  const auto input = std::make_shared<search::graph>(search::make_graph(vertices));
  return [=](const worker& self) {
    std::mt19937 random{self.seed};
    for (unsigned done = 0; done < searches; ++done)
      search::search_from(self, *input, random() % search::sources);
  };
}
