// Times llama.cpp's sampler chain on a file of f32 rows, and prints {"us", "tokens"}.
//
// Usage: llama_sampler ROWS WIDTH [NAME=VALUE]...

#include <llama-cpp.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <map>
#include <string>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;
using Row = std::vector<float>;
using namespace std::chrono_literals;

std::vector<Row> read_rows(const char* path, size_t width) {
  std::ifstream file(path, std::ios::binary);
  std::vector<Row> rows;
  for (Row row(width); file.read(reinterpret_cast<char*>(row.data()), width * sizeof(float));) {
    rows.push_back(row);
  }
  return rows;
}

// Only the stages that the case needs. Top-k comes early, so that later ones see k candidates. The
// temperature comes before top-p, which gives the distribution that logitguard samples.
llama_sampler_ptr make_chain(std::map<std::string, float> params) {
  const auto has = [&](const char* name) { return params.count(name) != 0; };
  const float temperature = has("temperature") ? params["temperature"] : 1;
  llama_sampler_ptr chain(llama_sampler_chain_init(llama_sampler_chain_default_params()));
  const auto add = [&](llama_sampler* stage) { llama_sampler_chain_add(chain.get(), stage); };
  if (temperature == 0) {
    add(llama_sampler_init_greedy());
    return chain;
  }
  // The other settings are both samplers' defaults. Without breakers it needs no vocabulary.
  if (has("dry_multiplier"))
    add(llama_sampler_init_dry(nullptr, params["dry_multiplier"], 1.75f, 2, 64, nullptr, 0));
  if (has("top_n_sigma")) add(llama_sampler_init_top_n_sigma(params["top_n_sigma"]));
  if (has("top_k")) add(llama_sampler_init_top_k(static_cast<int>(params["top_k"])));
  if (temperature != 1) add(llama_sampler_init_temp(temperature));
  if (has("top_p")) add(llama_sampler_init_top_p(params["top_p"], 1));
  if (has("typical_p")) add(llama_sampler_init_typical(params["typical_p"], 1));
  if (has("xtc_probability"))
    add(llama_sampler_init_xtc(params["xtc_probability"], params["xtc_threshold"], 1, 1));
  add(llama_sampler_init_dist(1));
  return chain;
}

// The work of llama_sampler_sample, which cannot be called without a model.
llama_token sample(llama_sampler* chain, const Row& row, std::vector<llama_token_data>& buffer) {
  const auto width = static_cast<llama_token>(row.size());
  for (llama_token id = 0; id < width; ++id) buffer[id] = {id, row[id], 0.0f};
  llama_token_data_array candidates{buffer.data(), buffer.size(), /*selected=*/-1, /*sorted=*/false};
  llama_sampler_apply(chain, &candidates);
  const llama_token token = candidates.data[candidates.selected].id;
  llama_sampler_accept(chain, token);
  return token;
}

// The median microseconds of a round, over at least three rounds and `duration`.
template <typename Round>
double median_micros(Clock::duration duration, Round round) {
  std::vector<double> micros;
  for (const auto end = Clock::now() + duration; micros.size() < 3 || Clock::now() < end;) {
    const auto start = Clock::now();
    round();
    micros.push_back(std::chrono::duration<double, std::micro>(Clock::now() - start).count());
  }
  std::sort(micros.begin(), micros.end());
  return micros[micros.size() / 2];
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) {
    std::fputs("usage: llama_sampler ROWS WIDTH [NAME=VALUE]...\n", stderr);
    return 2;
  }
  const std::vector<Row> rows = read_rows(argv[1], std::stoul(argv[2]));
  if (rows.empty()) {
    std::fprintf(stderr, "%s holds no rows\n", argv[1]);
    return 1;
  }
  std::map<std::string, float> params;
  for (const std::string& pair : std::vector<std::string>(argv + 3, argv + argc))
    params[pair.substr(0, pair.find('='))] = std::stof(pair.substr(pair.find('=') + 1));
  const llama_sampler_ptr chain = make_chain(params);
  std::vector<llama_token_data> buffer(rows[0].size());
  std::vector<llama_token> tokens(rows.size());
  // As for the other samplers, a round has only as many rows as the L3 cache holds.
  constexpr size_t kSet = 16;
  double micros = 0;
  for (size_t first = 0; first < rows.size(); first += kSet) {
    const auto round = [&] {
      for (size_t row = first; row < std::min(first + kSet, rows.size()); ++row)
        tokens[row] = sample(chain.get(), rows[row], buffer);
    };
    median_micros(50ms, round);  // Warm-up.
    micros += median_micros(250ms, round);
  }
  std::printf(R"({"us": %f, "tokens": [)", micros / rows.size());
  for (size_t row = 0; row < rows.size(); ++row) std::printf("%s%d", row ? ", " : "", tokens[row]);
  std::puts("]}");
}
