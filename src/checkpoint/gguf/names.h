#pragma once

#include <string>
#include <vector>

namespace hysparse::gguf {

// What a GGUF may call a tensor of a safetensors checkpoint, the likeliest first. `layer` is -1 outside them.
std::vector<std::string> names_for(const std::string& original, int layer);

}  // namespace hysparse::gguf
