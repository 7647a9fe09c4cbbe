#include "cache/disk_cache.h"

#include <algorithm>
#include <charconv>
#include <cstring>

#include "base/integers.h"

namespace hysparse {
namespace {

constexpr int64_t kBlockBytes = int64_t{8} << 20;
constexpr int64_t kHeaderRoom = 64;

// A context file holds the number of tokens, the tokens, and a hash of the salt.
std::vector<std::byte> encode_context(const std::string& salt, std::span<const Token> tokens) {
  const uint64_t count = tokens.size();
  std::vector<std::byte> bytes(sizeof count + tokens.size_bytes() + salt.size());
  std::memcpy(bytes.data(), &count, sizeof count);
  std::memcpy(&bytes[sizeof count], tokens.data(), tokens.size_bytes());
  std::memcpy(&bytes[sizeof count + tokens.size_bytes()], salt.data(), salt.size());
  return bytes;
}

// Salts are tenants' secrets, so only their hashes are stored.
std::string conceal(const std::string& salt) { return chain_hash("salt", std::as_bytes(std::span(salt))); }

}  // namespace

DiskCache::DiskCache(const std::string& folder, int64_t limit, uint64_t identity, int64_t entry_bytes,
                     std::optional<int32_t> reach, int64_t state_bytes, int32_t tile)
    : folder_(folder, limit, identity),
      identity_(identity),
      entry_bytes_(entry_bytes),
      block_tokens_(static_cast<int32_t>(std::clamp<int64_t>(kBlockBytes / entry_bytes, 64, 4096)) / tile *
                    tile),
      most_tokens_(std::max<int64_t>(0, limit / (state_bytes > 0 ? 2 : 1) - 4 * kHeaderRoom) /
                   (entry_bytes + int64_t{sizeof(Token)} + 1)),
      most_states_(limit / 2 / (state_bytes + kHeaderRoom)),
      index_(reach) {
  for (const std::string& name : folder_.names()) {
    if (int32_t position = 0;
        name.ends_with(kStateExtension) &&
        std::from_chars(name.data(), name.data() + name.size(), position).ec == std::errc())
      state_positions_.insert(position);
    const auto bytes = name.ends_with(kContextExtension) ? folder_.read(name) : std::nullopt;
    uint64_t count = 0;
    if (!bytes || bytes->size() <= sizeof count) continue;
    std::memcpy(&count, bytes->data(), sizeof count);
    const Bytes rest = std::span(*bytes).subspan(sizeof count);
    if (count == 0 || count > rest.size() / sizeof(Token)) continue;
    std::vector<Token> tokens(count);
    std::memcpy(tokens.data(), rest.data(), count * sizeof(Token));
    const Bytes salt = rest.subspan(count * sizeof(Token));
    add({reinterpret_cast<const char*>(salt.data()), salt.size()}, tokens);
  }
}

DiskCache::Context DiskCache::files_of(const std::string& salt, std::span<const Token> tokens) const {
  Context context{std::to_string(identity_) + salt};
  std::string hash = context.root;
  for (size_t first = 0; first < tokens.size(); first += block_tokens_) {
    hash = chain_hash(
        hash, std::as_bytes(tokens.subspan(first, std::min<size_t>(block_tokens_, tokens.size() - first))));
    context.blocks.push_back(hash + kEntriesExtension);
  }
  context.file = hash + kContextExtension;
  return context;
}

// For the state after these tokens, which begin the context.
std::string DiskCache::state_file(const Context& context, std::span<const Token> tokens) const {
  const size_t whole = tokens.size() / block_tokens_;
  const std::string& earlier = whole > 0 ? context.blocks[whole - 1] : context.root;
  return std::to_string(tokens.size()) + '-' +
         chain_hash(earlier, std::as_bytes(tokens.subspan(whole * block_tokens_))) + kStateExtension;
}

void DiskCache::add(const std::string& salt, std::span<const Token> tokens) {
  index_.insert(next_id_, salt, tokens);
  contexts_[next_id_++] = files_of(salt, tokens);
}

// The end first, so that eviction leaves a prefix.
void DiskCache::mark_used(const Context& context) {
  for (auto block = context.blocks.rbegin(); block != context.blocks.rend(); ++block)
    folder_.mark_used(*block);
  folder_.mark_used(context.file);
}

std::vector<Hit> DiskCache::find(const std::string& salt, std::span<const Token> tokens) const {
  return index_.find(conceal(salt), tokens);
}

std::vector<Hit> DiskCache::closest(const std::string& salt, std::span<const Token> tokens,
                                    int32_t to_beat) const {
  return index_.closest(conceal(salt), tokens, to_beat);
}

std::deque<BlockRead> DiskCache::plan_reads(std::span<const Hit> exact, std::span<const Hit> spliced,
                                            const std::vector<bool>& known) {
  std::deque<BlockRead> reads;
  std::map<std::string, BlockRead*> by_name;
  const auto add = [&](const Hit& part, bool is_spliced) {
    const int32_t block = part.source / block_tokens_;
    const std::string& name = contexts_.at(part.context).blocks[block];
    BlockRead*& read = by_name[name];
    if (read == nullptr) {
      const auto length = static_cast<int32_t>(index_.tokens(part.context).size());
      read = &reads.emplace_back(
          BlockRead{name, {block * block_tokens_, std::min(length, (block + 1) * block_tokens_)}});
    }
    read->parts.push_back({part, is_spliced});
  };
  std::set<ContextId> used;
  for (const bool is_spliced : {false, true}) {
    for (const Hit& hit : is_spliced ? spliced : exact) {
      if (used.insert(hit.context).second) mark_used(contexts_.at(hit.context));
      for (int32_t first = hit.first, end = first; first < hit.end(); first = end) {
        const int32_t block_end = round_up(first - hit.shift() + 1, block_tokens_) + hit.shift();
        while (end < std::min(hit.end(), block_end) && known[end] == known[first]) ++end;
        if (!known[first]) add(hit.between(first, end), is_spliced);
      }
    }
  }
  return reads;
}

bool DiskCache::load(const BlockRead& read, std::span<const int32_t> slots, CacheStorage& storage) {
  if (!folder_.has(read.name)) return false;
  const auto bytes = folder_.read(read.name);
  const int64_t count = read.block.end - read.block.first;
  if (!bytes || std::ssize(*bytes) != count * entry_bytes_) {
    folder_.remove(read.name);  // so that the next save replaces it
    return false;
  }
  for (const auto& [hit, spliced] : read.parts)
    storage.write(slots.subspan(hit.first, hit.length), *bytes, hit.source - read.block.first, count);
  return true;
}

std::optional<Snapshot> DiskCache::load_state(const Hit& hit, StatePool& pool, StateStorage& storage) {
  for (auto position = state_positions_.upper_bound(hit.source + hit.length);
       position != state_positions_.begin() && *--position > hit.source;) {
    const std::string name =
        state_file(contexts_.at(hit.context), index_.tokens(hit.context).first(*position));
    if (!folder_.has(name)) continue;
    const auto bytes = folder_.read(name);
    if (!bytes || std::ssize(*bytes) != storage.slot_bytes()) {
      folder_.remove(name);
      continue;
    }
    const StateSlot slot = pool.take();
    if (!slot) break;
    storage.write(*slot, *bytes);
    folder_.mark_used(name);
    return Snapshot{*position + hit.shift(), slot};
  }
  return std::nullopt;
}

bool DiskCache::write(const std::string& name, Bytes payload) {
  for (const std::string& removed : folder_.trim(std::ssize(payload) + kHeaderRoom)) {
    const auto context = std::find_if(contexts_.begin(), contexts_.end(),
                                      [&](const auto& entry) { return entry.second.file == removed; });
    if (context == contexts_.end()) continue;
    index_.erase(context->first);
    contexts_.erase(context);
  }
  return folder_.write(name, payload);
}

// A context takes at most half of the folder for its states, those that are worth the most.
DiskCache::Save DiskCache::begin_save(const std::string& salt, std::span<const Token> tokens,
                                      const SnapshotChain& states) {
  constexpr int64_t kWorthAFile = 16;
  Save save{files_of(salt, tokens)};
  std::multimap<int64_t, SnapshotChain> by_worth;
  for (const SnapshotChain& each : snapshots_of(states)) {
    if (each->position <= std::ssize(tokens) && each->exact && worth_of(*each) >= kWorthAFile)
      by_worth.emplace(worth_of(*each), each);
  }
  while (std::ssize(by_worth) > most_states_) by_worth.erase(by_worth.begin());
  for (const auto& [worth, each] : by_worth) {
    const std::string name = state_file(save.context, tokens.first(each->position));
    folder_.mark_used(name);
    if (!folder_.has(name)) save.states.emplace_back(name, each);
  }
  mark_used(save.context);
  return save;
}

bool DiskCache::save_some(const std::string& salt, std::span<const Token> tokens,
                          std::span<const int32_t> slots, const CacheStorage& storage,
                          const SnapshotChain& states) {
  tokens = tokens.first(std::min(std::ssize(tokens), most_tokens_));
  if (tokens.empty()) return true;
  const std::string concealed = conceal(salt);
  if (!saving_) saving_ = begin_save(concealed, tokens, states);
  const std::vector<std::string>& blocks = saving_->context.blocks;
  size_t& block = saving_->next_block;
  while (block < blocks.size() && folder_.has(blocks[block])) ++block;
  if (block < blocks.size()) {
    const size_t first = block * block_tokens_;
    const auto entries =
        storage.read(slots.subspan(first, std::min<size_t>(block_tokens_, tokens.size() - first)));
    if (write(blocks[block++], entries)) return false;
  } else if (!saving_->states.empty()) {
    const auto [name, snapshot] = std::move(saving_->states.back());
    saving_->states.pop_back();
    if (snapshot->state && write(name, storage.states().read(*snapshot->state)))
      state_positions_.insert(snapshot->position);
    return false;
  } else {
    commit(concealed, tokens, saving_->context);
  }
  saving_.reset();
  return true;
}

// Contexts that this one continues go only once it is whole, so a kill at any moment loses none of them.
void DiskCache::commit(const std::string& salt, std::span<const Token> tokens, const Context& context) {
  if (!write(context.file, encode_context(salt, tokens))) return;
  for (const Hit& prefix : index_.prefixes(salt, tokens)) {
    if (prefix.length < std::ssize(index_.tokens(prefix.context))) continue;
    const Context older = std::move(contexts_.extract(prefix.context).mapped());
    index_.erase(prefix.context);
    if (older.file == context.file) continue;
    folder_.remove(older.file);
    if (prefix.length % block_tokens_ != 0) folder_.remove(older.blocks.back());
  }
  add(salt, tokens);
  mark_used(context);
}

}  // namespace hysparse
