// SELECT region, SUM(price * quantity) FROM sales JOIN customers WHERE ... GROUP BY region, as a column store
// runs it: each operator allocates its results.
#include <algorithm>
#include <numeric>

#include "kit.cuh"

namespace cupool::programs::join {

using column = array<unsigned>;
using total = unsigned long long;

constexpr unsigned absent = ~0U;
constexpr unsigned regions = 1000;
constexpr unsigned sales_of_a_customer = 8;

/// Open addressing, with the slot of a key as its number.
struct key_table {
  unsigned* keys;
  unsigned slots;

  __device__ unsigned insert(unsigned key) const {
    for (unsigned slot = scramble(key) % slots;; slot = (slot + 1) % slots) {
      const unsigned found = keys[slot] == key ? key : atomicCAS(&keys[slot], absent, key);
      if (found == absent || found == key) return slot;
    }
  }

  __device__ unsigned find(unsigned key) const {
    for (unsigned slot = scramble(key) % slots;; slot = (slot + 1) % slots) {
      if (keys[slot] == key) return slot;
      if (keys[slot] == absent) return absent;
    }
  }
};

/// Both tables are sorted by day, so a query reads a range of each.
struct database {
  std::shared_ptr<unsigned> customer_id, region, buyer, price, quantity;
  std::vector<total> checksum_before;  ///< Of the sales before each row.
};

database make_database(unsigned rows) {
  std::mt19937 random{1};
  std::vector<unsigned> id(rows / sales_of_a_customer), region(id.size());
  std::iota(id.begin(), id.end(), 0);
  std::shuffle(id.begin(), id.end(), random);
  std::generate(region.begin(), region.end(), [&] { return random() % regions; });

  std::vector<unsigned> buyer(rows), price(rows), quantity(rows);
  std::vector<total> before(rows + 1);
  for (unsigned row = 0; row < rows; ++row) {
    const unsigned customer = row / sales_of_a_customer;
    const bool known = random() % 4 != 0;
    buyer[row] = known ? id[customer] : rows + row;
    price[row] = random() % 1000;
    quantity[row] = random() % 10;
    const total revenue = known ? price[row] * quantity[row] : 0;
    before[row + 1] = before[row] + revenue * scramble(region[customer]);
  }
  return {resident(id), resident(region), resident(buyer), resident(price), resident(quantity), before};
}

/// The row numbers of each match, on the two sides.
std::pair<column, column> inner_join(const worker& self, const unsigned* build, unsigned build_rows,
                                     const unsigned* probe, unsigned probe_rows) {
  const column keys{self, 2 * build_rows}, row_in_slot{self, keys.size()};
  keys.set_bytes(0xff);
  const key_table table{keys.data(), keys.size()};
  launch(self.stream, build_rows,
         [=, rows = row_in_slot.data()] __device__(unsigned row) { rows[table.insert(build[row])] = row; });

  const column matches{self, probe_rows};
  launch(self.stream, probe_rows, [=, matches = matches.data()] __device__(unsigned row) {
    matches[row] = table.find(probe[row]) != absent ? 1 : 0;
  });
  const auto ends = ends_of(self, matches);
  column left{self, ends.second}, right{self, ends.second};
  launch(self.stream, probe_rows,
         [=, rows = row_in_slot.data(), ends = ends.first.data(), left = left.data(),
          right = right.data()] __device__(unsigned row) {
           const unsigned slot = table.find(probe[row]);
           if (slot == absent) return;
           left[ends[row] - 1] = rows[slot];
           right[ends[row] - 1] = row;
         });
  return {std::move(left), std::move(right)};
}

column gather(const worker& self, const unsigned* from, const column& rows) {
  column result{self, rows.size()};
  launch(self.stream, rows.size(),
         [=, rows = rows.data(), to = result.data()] __device__(unsigned i) { to[i] = from[rows[i]]; });
  return result;
}

column multiply(const worker& self, const column& left, const column& right) {
  column result{self, left.size()};
  launch(self.stream, left.size(),
         [a = left.data(), b = right.data(), to = result.data()] __device__(unsigned i) {
           to[i] = a[i] * b[i];
         });
  return result;
}

/// Sums by group, and gives a checksum of the groups. Any row may have a group of its own.
total sum_by_group(const worker& self, const column& groups, const column& values) {
  const column keys{self, groups.size() + 1};
  const array<total> sums{self, keys.size()}, terms{self, keys.size()};
  keys.set_bytes(0xff);
  sums.set_bytes(0);
  const key_table table{keys.data(), keys.size()};
  launch(self.stream, groups.size(),
         [=, groups = groups.data(), values = values.data(), sums = sums.data()] __device__(unsigned row) {
           atomicAdd(&sums[table.insert(groups[row])], total{values[row]});
         });
  launch(self.stream, keys.size(), [=, sums = sums.data(), terms = terms.data()] __device__(unsigned slot) {
    terms[slot] = sums[slot] * scramble(table.keys[slot]);
  });
  return read(self, sum(self, terms).data());
}

void query(const worker& self, const database& data, unsigned first_customer, unsigned customers) {
  const unsigned first = first_customer * sales_of_a_customer, rows = customers * sales_of_a_customer;
  const auto [left, right] =
      inner_join(self, data.customer_id.get() + first_customer, customers, data.buyer.get() + first, rows);
  const column region = gather(self, data.region.get() + first_customer, left);
  const column revenue = multiply(self, gather(self, data.price.get() + first, right),
                                  gather(self, data.quantity.get() + first, right));
  require_result(sum_by_group(self, region, revenue) ==
                 data.checksum_before[first + rows] - data.checksum_before[first]);
}

}  // namespace cupool::programs::join

cupool::programs::job cupool::programs::hash_join(unsigned most_rows, unsigned queries) {
  const auto data = std::make_shared<join::database>(join::make_database(most_rows));
  const unsigned all = most_rows / join::sales_of_a_customer;
  return [=](const worker& self) {
    std::mt19937 random{self.seed};
    for (unsigned done = 0; done < queries; ++done) {
      const unsigned customers = draw_size(random, all / 8, all);
      join::query(self, *data, random() % (all - customers + 1), customers);
    }
  };
}
