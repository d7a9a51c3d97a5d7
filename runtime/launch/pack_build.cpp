#include "launch/pack_build.h"

#include <algorithm>
#include <future>

#include "base/fail.h"
#include "base/thread_pool.h"
#include "kiln/log.h"
#include "launch/cached_compiler.h"
#include "store/image_choice.h"
#include "store/pack_copy.h"

namespace kiln {
namespace {

using Image = PackDraft::Kernel::Image;

const Compiler& compiler_for(const BuildTarget& target) {
  const Compiler* compiler = Compiler::find();
  if (compiler == nullptr) fail(ErrorCode::kNoCompiler, "can't build: {}", Compiler::why_missing());
  if (!compiler->can_target(target.arch)) {
    fail(ErrorCode::kUnsupported, "NVRTC {}.{} no longer compiles for {}", compiler->info().major,
         compiler->info().minor, target.arch.name());
  }
  return *compiler;
}

Image compile(const CachedCompiler& cached, const KernelData& kernel, const BuildTarget& target) {
  const Activity activity;
  const Compiler& compiler = compiler_for(target);
  std::string name = compiler.target(target.arch);
  if (target.ptx && name.starts_with("sm_")) name.replace(0, 2, "compute");
  if (!target.ptx && !name.starts_with("sm_")) {
    log(LogLevel::kWarn, fmt::format("this NVRTC doesn't know {}, so kernel '{}' gets PTX for {}",
                                     target.arch.name(), kernel.spec.name, name));
  }
  const CompiledKernel code =
      cached.compile(compiler, kernel, name, kernel.source->snapshot())->code;
  const ImageInfo info = inspect_image(*code.image, kernel.source->path());
  if (const auto& sizes = find_entry(info, code.symbol, kernel.source->path()).param_sizes) {
    check_signature(kernel.spec, *sizes, kernel.source->path());
  }
  return {code, info.format == ImageFormat::kPtx ? info.arch : target.arch};
}

void keep_images(const KernelData& kernel, PackDraft::Kernel& built) {
  if (kernel.built_from && kernel.built_from != built.built_from) return;
  const std::vector<Image> fresh = built.images;
  for (const KernelImage& image : kernel.images) {
    const auto replaces = [&](const Image& other) {
      return other.arch == image_arch(image) &&
             image_format(*other.code.image) == image.file->format();
    };
    if (std::ranges::any_of(fresh, replaces)) continue;
    built.images.push_back({load_image(kernel, image), image.arch});
  }
}

}  // namespace

PackDraft build_pack(const KernelPack& pack, std::span<const BuildTarget> targets,
                     const ManagerOptions& options,
                     const std::function<void(std::size_t, std::size_t)>& progress) {
  const PackData& data = *pack.data();
  PackDraft draft{.tuning = data.tuning};
  for (const KernelData& kernel : data.kernels) add_with_sources(draft, data, kernel);

  // Shared with the tasks, which may still be running when a failure leaves this function.
  struct Work {
    Work(KernelPack built, const ManagerOptions& settings)
        : pack(std::move(built)),
          cache(settings.cache_dir.value_or("off"), settings.cache_max.value_or(2 * kGiB)) {}
    KernelPack pack;
    DiskCache cache;
    CachedCompiler compiler{cache, {}};
  };
  const auto work = std::make_shared<const Work>(pack, options);
  ThreadPool pool(options.compile_threads);
  std::vector<std::pair<std::size_t, std::future<Image>>> jobs;
  for (std::size_t i = 0; i < data.kernels.size(); ++i) {
    if (!data.kernels[i].source) continue;
    for (const BuildTarget& target : targets) {
      const auto task = std::make_shared<std::packaged_task<Image()>>([work, i, target] {
        return compile(work->compiler, work->pack.data()->kernels[i], target);
      });
      jobs.emplace_back(i, task->get_future());
      pool.submit([task](bool cancelled) {
        if (!cancelled) (*task)();
      });
    }
  }
  for (std::size_t done = 0; done < jobs.size(); ++done) {
    if (progress) progress(done, jobs.size());
    draft.kernels[jobs[done].first].images.push_back(jobs[done].second.get());
  }
  for (std::size_t i = 0; i < data.kernels.size(); ++i)
    keep_images(data.kernels[i], draft.kernels[i]);
  return draft;
}

std::vector<std::string> verify_pack(const KernelPack& pack) {
  const PackData& data = *pack.data();
  std::vector<std::string> problems;
  const auto check = [&](const auto& step) {
    try {
      step();
    } catch (const Error& error) {
      if (std::ranges::count(problems, error.what()) == 0) problems.emplace_back(error.what());
    }
  };
  for (const auto& [name, why] : data.refused) problems.push_back(why);
  if (data.files) {
    for (const auto& file : data.files->expected()) {
      check([&] { return data.files->read_text(file.first); });
    }
  }
  for (const KernelData& kernel : data.kernels) {
    for (const KernelImage& image : kernel.images) check([&] { load_image(kernel, image); });
    if (!kernel.source) continue;
    check([&] {
      const Digest digest = kernel.source_digest(kernel.source->snapshot().key);
      if (digest == kernel.built_from.value_or(digest)) return;
      fail(ErrorCode::kBadFormat, "kernel '{}': its images weren't built from its present source",
           kernel.spec.name);
    });
  }
  return problems;
}

}  // namespace kiln
