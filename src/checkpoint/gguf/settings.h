// A GGUF's settings, as the config.json of the checkpoint that it was made from.
#pragma once

#include "checkpoint/gguf/file.h"

namespace hysparse::gguf {

Json config_of(const File& file);

}  // namespace hysparse::gguf
