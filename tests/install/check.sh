#!/bin/sh
# The wheel in dist/ and the C++ package of build/ must each answer a question outside the checkout.
set -eu
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"$1" -m venv "$scratch/venv"
cd "$scratch"

fact="The port for billing is 48213."
question="What is the port for billing?"
expect_fact() {
  [ "$2" = "$fact" ] || { echo "$1 answered: $2" >&2; exit 1; }
  echo "$1 works"
}

venv/bin/pip install --quiet --disable-pip-version-check "$checkout"/dist/*.whl
echo "$fact" > notes.txt
expect_fact "The wheel" "$(venv/bin/hysparse run --model needle-4m --file notes.txt "$question")"

cmake --install "$checkout/build" --prefix prefix > /dev/null
cp -r "$checkout/examples/cpp" example
cmake -S example -B example/build -G Ninja -DCMAKE_PREFIX_PATH="$scratch/prefix" > /dev/null
cmake --build example/build > /dev/null
expect_fact "The C++ package" "$(example/build/ask prefix/share/hysparse/needle-4m "$fact
$question")"

# Any system has the C and C++ libraries. cuBLAS comes with CUDA or from pip.
if ldd venv/lib/*/site-packages/hysparse/*.so* | grep '=>' |
    grep -vE "$scratch/venv|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|cublasLt)\.so"; then
  echo "The wheel needs a library that it does not hold" >&2
  exit 1
fi
if ldd prefix/lib*/*.so venv/lib/*/site-packages/hysparse/*.so | grep -F "$checkout"; then
  echo "An installed library depends on the checkout" >&2
  exit 1
fi
