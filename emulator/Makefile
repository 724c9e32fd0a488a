# Builds the stand-in driver and the kernels for the CPU. scripts/emulate is the usual way in.
#
#   make -C emulator OUT=DIR [SANITIZER=address|thread] [CSRC=DIR] [libraries|tests]

ifndef OUT
$(error OUT must name the build folder)
endif
SANITIZER ?= none
CSRC ?= ../csrc
CXX := g++
MAKEFLAGS += --no-builtin-rules

FLAGS := -std=c++17 -O2 -g1 -fPIC -ffp-contract=off -fno-strict-aliasing -fno-semantic-interposition \
  -fno-plt -Wall -Wextra -Wno-unknown-pragmas -Iinclude
FLAGS += $(if $(shell grep -m1 -ow fma /proc/cpuinfo),-mfma)
# A barrier is known by the calls that lead to it, so each must keep its own frame and source line.
FLAGS += -fno-omit-frame-pointer -fno-optimize-sibling-calls -fno-crossjumping -fno-tree-tail-merge \
  -fno-ipa-icf -fno-partial-inlining

DRIVER_FLAGS := -fvisibility=hidden
# Most distributions ship it with gcc. Without it a barrier is known by its own line alone.
ifneq ($(wildcard $(shell $(CXX) -print-file-name=libbacktrace.a)),)
DRIVER_FLAGS += -DSIMT_LIBBACKTRACE
DRIVER_LIBRARIES := -lbacktrace
endif

ifeq ($(SANITIZER),address)
SANITIZE := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
DRIVER_FLAGS += -fsanitize=address
else ifeq ($(SANITIZER),thread)
SANITIZE := -fsanitize=thread
DRIVER_FLAGS += -DSIMT_TSAN
else ifneq ($(SANITIZER),none)
$(error SANITIZER must be none, address or thread, not $(SANITIZER))
endif

DRIVER_OBJECTS := $(patsubst %.cpp,$(OUT)/%.o,$(wildcard simt/*.cpp driver/*.cpp))
KERNEL_SOURCES := $(abspath $(wildcard $(CSRC)/*.cu))
KERNEL_OBJECTS := $(patsubst %.cu,$(OUT)/kernels/%.o,$(notdir $(KERNEL_SOURCES)))
TEST_PROGRAMS := $(patsubst %.cu,$(OUT)/%,$(wildcard tests/*.cu))
LINK_DRIVER = $(OUT)/libcuda.so.1 -Wl,-rpath,'$$ORIGIN:$$ORIGIN/..'

# Timestamps show neither changed flags nor another set of sources, so these files record them.
record = $(shell mkdir -p $(OUT); echo '$2' | cmp -s - $(OUT)/$1 || echo '$2' >$(OUT)/$1)
$(call record,flags,$(CURDIR) $(FLAGS) $(DRIVER_FLAGS) $(SANITIZE) $(shell $(CXX) -dumpfullversion))
$(call record,sources,$(KERNEL_SOURCES))

.PHONY: libraries tests
.DELETE_ON_ERROR:
libraries: $(OUT)/liblogitguard_kernels.so $(OUT)/libcuda.so $(OUT)/libnccl.so.2
tests: $(TEST_PROGRAMS)

# Only the scheduler is hot, and the rest takes longer to optimise than it ever runs.
$(OUT)/driver/%.o: OPTIMISE := -O0
$(OUT)/%.o: %.cpp $(OUT)/flags
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) $(DRIVER_FLAGS) $(OPTIMISE) -MMD -MP -c $< -o $@

# The driver is never unloaded, since host threads and fibers keep pointers into it.
$(OUT)/libcuda.so.1: $(DRIVER_OBJECTS)
	$(CXX) -shared $(SANITIZE) $^ $(DRIVER_LIBRARIES) -o $@ \
	  -Wl,-soname,libcuda.so.1,-z,nodelete,-Bsymbolic-functions,--exclude-libs,ALL

# cudarc tries this name first, and must not find a real driver under it. The second name is that of
# driver/nccl.cpp.
$(OUT)/libcuda.so $(OUT)/libnccl.so.2: | $(OUT)/libcuda.so.1
	ln -sf libcuda.so.1 $@

$(OUT)/kernels/%.o: $(abspath $(CSRC))/%.cu $(OUT)/flags $(OUT)/sources
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) $(SANITIZE) -MMD -MP -x c++ -c $< -o $@

$(OUT)/liblogitguard_kernels.so: $(KERNEL_OBJECTS) $(OUT)/sources $(OUT)/libcuda.so.1
	$(CXX) -shared $(SANITIZE) $(KERNEL_OBJECTS) $(LINK_DRIVER) -o $@ \
	  -Wl,-soname,liblogitguard_kernels.so,-z,defs

$(OUT)/tests/%: tests/%.cu $(OUT)/flags | $(OUT)/libcuda.so.1
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) $(SANITIZE) -MMD -MP -x c++ $< -x none $(LINK_DRIVER) -o $@

-include $(wildcard $(OUT)/*/*.d)

# A dependency file may name a source that has since moved.
%.cu: ;
