#pragma once

#include <functional>
#include <vector>

namespace hysparse::calibration {

// What selecting in only these layers costs. They ascend.
using CostOfAnchors = std::function<double(const std::vector<int>& anchors)>;

// Ranks layers by how much they are needed as anchors: any first few are a good set. It starts with all, and
// drops the one that is missed least, again and again. `dropped` gets each smaller set.
std::vector<int> rank_anchors(std::vector<int> layers, const CostOfAnchors& cost,
                              const std::function<void(const std::vector<int>&)>& dropped);

}  // namespace hysparse::calibration
