// Prints the kernels of a call: routes FAMILY NAME=NUMBER... The test writes rows.h.
#include <cstdio>
#include <map>
#include <stdexcept>
#include <string>

#include "cuda/host/router.h"

using namespace flash;

const cuda::Kernel kTable[] = {
#include "rows.h"
};

int main(int count, char** words) {
  std::map<std::string, int> given = {{"batch", 1},   {"queries", 1024}, {"keys", 1024},
                                      {"heads", 32},  {"kv_heads", 8},   {"head_dim", 128},
                                      {"kv_type", 1}, {"scale", 1},      {"shared", 227}};
  for (int i = 2; i < count; ++i) {
    const std::string word = words[i];
    given[word.substr(0, word.find('='))] = std::stoi(word.substr(word.find('=') + 1));
  }
  static int64_t somewhere;
  const auto pointer = [&](const char* name) { return given[name] ? &somewhere : nullptr; };
  const auto indices = [&](const char* name) { return reinterpret_cast<int32_t*>(pointer(name)); };

  Problem problem{.types = {given["fp8"] ? DType::kFloat8 : DType::kBFloat16,
                            given["fp8"] ? DType::kFloat8 : DType(given["kv_type"])},
                  .batch = given["batch"],
                  .heads = given["heads"],
                  .kv_heads = given["kv_heads"],
                  .head_dim = given["head_dim"],
                  .value_dim = given["value_dim"] ? given["value_dim"] : given["head_dim"],
                  .queries = {given["queries"], indices("packed"), nullptr, pointer("segments")},
                  .keys = {given["keys"], indices("packed_keys"), indices("used")},
                  .scale = float(given["scale"]),
                  .softcap = float(given["softcap"]),
                  .bias = {pointer("bias")},
                  .tree_mask = reinterpret_cast<uint8_t*>(pointer("tree")),
                  .rng_state = pointer("dropout"),
                  .deterministic = given["deterministic"] != 0,
                  .attention_chunk = given["chunk"],
                  .mask = {indices("mask")}};
  problem.alibi_slopes = reinterpret_cast<float*>(pointer("alibi"));
  if (given["causal"]) problem.upper = 0;
  CacheLayout cache{.first_slots = indices("leftpad")};
  if (const int page = given["page"]) {
    cache = {1000, page, indices("page"), given["keys"] / page, cache.first_slots};
  }
  try {
    cuda::Family family = cuda::family_in(kTable, words[1], given["shared"] * 1024);
    family.multiprocessors = 132;
    const ForwardArgs forward{.problem = problem,
                              .q = {.row_stride = given["row_stride"]},
                              .cache = cache,
                              .num_splits = given["splits"],
                              .alignment = given["unaligned"] ? 8 : kChunkBytes};
    const BackwardArgs backward{.problem = problem, .dbias = {pointer("dbias")}};
    for (const auto& [kernel, share] :
         given["backward"] ? route(family, backward) : route(family, forward)) {
      std::printf("%s ", kernel->name);
    }
  } catch (const std::invalid_argument& error) {
    std::printf("%s", error.what());
  }
}
