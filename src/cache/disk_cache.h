#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "cache/cache_folder.h"
#include "cache/context_index.h"
#include "cache/snapshots.h"
#include "cache/storage.h"
#include "hysparse/engine.h"

namespace hysparse {

// All that a prompt takes from one saved block.
struct BlockRead {
  struct Part {
    Hit hit;
    bool spliced = false;
  };

  std::string name;
  Positions block;  // in its context
  std::vector<Part> parts;
};

// Contexts that survive restarts. A context file lists tokens. Their entries lie in blocks, named by a hash
// of all tokens up to the block's end, so the turns of a conversation share them. So they do snapshots of
// recurrent state, each in a file of its own. Windows are rebuilt, not saved.
class DiskCache {
 public:
  // Blocks hold a multiple of `tile` tokens, since an entry can depend on the rest of its tile.
  DiskCache(const std::string& folder, int64_t limit, uint64_t identity, int64_t entry_bytes,
            std::optional<int32_t> reach, int64_t state_bytes = 0, int32_t tile = 1);

  // As ContextIndex's.
  std::vector<Hit> find(const std::string& salt, std::span<const Token> tokens) const;
  std::vector<Hit> closest(const std::string& salt, std::span<const Token> tokens, int32_t to_beat) const;

  // What it takes to load the entries of these hits that are not `known`. No block is read twice.
  std::deque<BlockRead> plan_reads(std::span<const Hit> exact, std::span<const Hit> spliced,
                                   const std::vector<bool>& known);
  // `slots` are the whole prompt's. False if the block has gone, or is damaged.
  bool load(const BlockRead& read, std::span<const int32_t> slots, CacheStorage& storage);

  // The latest state saved within the hit, after its start, with its position in the prompt.
  std::optional<Snapshot> load_state(const Hit& hit, StatePool& pool, StateStorage& storage);

  // Writes one file. Call it with the same arguments until it returns true, or abandon the save.
  bool save_some(const std::string& salt, std::span<const Token> tokens, std::span<const int32_t> slots,
                 const CacheStorage& storage, const SnapshotChain& states = nullptr);
  void abandon_save() { saving_.reset(); }

 private:
  struct Context {
    std::string root;  // of its blocks' hashes
    std::string file;
    std::vector<std::string> blocks;
  };
  struct Save {
    Context context;
    size_t next_block = 0;
    std::vector<std::pair<std::string, SnapshotChain>> states;  // still to write, the last first
  };

  // Salts in these are concealed.
  Context files_of(const std::string& salt, std::span<const Token> tokens) const;
  std::string state_file(const Context& context, std::span<const Token> tokens) const;
  Save begin_save(const std::string& salt, std::span<const Token> tokens, const SnapshotChain& states);
  void add(const std::string& salt, std::span<const Token> tokens);
  void commit(const std::string& salt, std::span<const Token> tokens, const Context& context);

  void mark_used(const Context& context);
  bool write(const std::string& name, Bytes payload);

  CacheFolder folder_;
  uint64_t identity_;
  int64_t entry_bytes_;
  int32_t block_tokens_;
  int64_t most_tokens_;                // of one context
  int64_t most_states_;                // likewise
  std::set<int32_t> state_positions_;  // at which some context may have one
  ContextIndex index_;
  std::map<ContextId, Context> contexts_;
  ContextId next_id_ = 0;
  std::optional<Save> saving_;
};

}  // namespace hysparse
