// Serves a TorchScript model of quantized tables, with LibTorch and without Python.
//
//   serve <libkernels.so of tbe_inference> <model.pt> <cpu or cuda>
//
// Each line of the input is the ids of one bag, feature by feature. The model's output is printed.
#include <ATen/ops/tensor.h>
#include <c10/core/InferenceMode.h>
#include <dlfcn.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>
#include <sstream>

int main(int count, char** arguments) try {
  if (count != 4) throw std::runtime_error("usage: serve <libkernels.so> <model.pt> <cpu or cuda>");
  // Loading the library registers its ops.
  if (!dlopen(arguments[1], RTLD_NOW)) throw std::runtime_error(dlerror());
  const c10::Device device(arguments[3]);
  torch::jit::Module model = torch::jit::load(arguments[2], device);

  std::vector<int64_t> indices, offsets{0};
  for (std::string line; std::getline(std::cin, line); offsets.push_back(indices.size())) {
    std::istringstream ids(line + "\n");
    for (int64_t id; !(ids >> std::ws).eof(); indices.push_back(id)) {
      if (!(ids >> id)) throw std::runtime_error("this line is not a list of ids: " + line);
    }
  }

  const c10::InferenceMode without_autograd;
  const at::Tensor output =
      model.forward({at::tensor(indices).to(device), at::tensor(offsets).to(device)}).toTensor();
  const at::Tensor values = output.to(at::kCPU, at::kFloat);
  std::cout.precision(9);
  for (int64_t i = 0; i < values.numel(); ++i) {
    std::cout << values.const_data_ptr<float>()[i] << ((i + 1) % values.size(-1) ? ' ' : '\n');
  }
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
