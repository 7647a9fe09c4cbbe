// Streams the bundled model's answer, and cancels it at the end of the first line.
//
//   ask PREFIX/share/hysparse/needle-4m "The port for billing is 48213. What is the port for billing?"
#include <hysparse/engine.h>

#include <iostream>
#include <string_view>

namespace {

// The library works on ids. The bundled model's are bytes, and these three.
constexpr hysparse::Token kUser = 256;
constexpr hysparse::Token kAssistant = 257;
constexpr hysparse::Token kEnd = 258;

void answer(hysparse::Engine& engine, std::string_view message) {
  hysparse::Request request;
  request.prompt.push_back(kUser);
  for (const unsigned char byte : message) request.prompt.push_back(byte);
  request.prompt.insert(request.prompt.end(), {kEnd, kAssistant});

  hysparse::Generation generation = engine.submit(std::move(request));
  hysparse::Update update;
  while (!update.finish_reason) {
    update = generation.next();
    for (const hysparse::ScoredToken& token : update.tokens) {
      if (token.id == '\n') generation.cancel();
      if (token.id < kUser) std::cout << static_cast<char>(token.id) << std::flush;
    }
  }
  std::cout << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: ask MODEL_FOLDER MESSAGE\n";
    return 2;
  }
  try {
    hysparse::Engine engine({.model = argv[1]});
    answer(engine, argv[2]);
  } catch (const hysparse::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
