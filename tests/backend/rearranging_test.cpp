// Whatever moves or widens a matrix keeps its values.
#include "base/rearranging.h"

#include <array>

#include "support/rig.h"

namespace hysparse::test {
namespace {

constexpr MatrixShape kShape{3, 512};

TEST(Rearranging, AnyTwoFormatsStack) {
  for (const MatrixFormat upper : all_formats_for(kShape.cols)) {
    for (const MatrixFormat lower : all_formats_for(kShape.cols)) {
      SCOPED_TRACE(format_name(upper) + " " + format_name(lower));
      const std::array parts{arbitrary_matrix(kShape, upper, 1, 1), arbitrary_matrix(kShape, lower, 1, 2)};
      const Matrix stacked = stack_rows(parts, {2 * kShape.rows, kShape.cols});
      expect_close(floats_of(stacked), join({floats_of(parts[0]), floats_of(parts[1])}), 1e-6);
      const auto is_integral = [](MatrixFormat format) {
        return format.quantized() && format.type != DType::fp8 && format.subscale_type() != DType::fp8;
      };
      EXPECT_TRUE(stacked.format.quantized() || !is_integral(upper) || !is_integral(lower));
    }
  }
}

TEST(Rearranging, RunsOfColumnsChangePlaces) {
  for (const MatrixFormat format : all_formats_for(kShape.cols)) {
    for (const int width : {8, 128}) {
      SCOPED_TRACE(format_name(format));
      const Matrix matrix = arbitrary_matrix(kShape, format, 1, 1);
      const Matrix gathered = gather_columns(matrix, width, [](int64_t run) { return run ^ 2; });
      const Floats before = floats_of(matrix);
      Floats expected(before.size());
      for (size_t i = 0; i < before.size(); ++i) expected[i] = before[i ^ static_cast<size_t>(2 * width)];
      EXPECT_EQ(floats_of(gathered), expected);
      EXPECT_TRUE(width == 8 || gathered.format.type == format.type);
    }
  }
}

TEST(Rearranging, SimpleFormatsHoldTheSameValues) {
  int widened = 0;
  for (const MatrixFormat format : affine_formats_for(kShape.cols)) {
    const std::optional<MatrixFormat> simple = simple_format_for(format);
    if (!simple) continue;
    const Matrix matrix = arbitrary_matrix(kShape, format, 1, 1);
    EXPECT_TRUE(simple->simple());
    EXPECT_EQ(floats_of(widen_matrix(matrix, *simple)), floats_of(matrix)) << format_name(format);
    ++widened;
  }
  EXPECT_EQ(widened, 5);
}

}  // namespace
}  // namespace hysparse::test
