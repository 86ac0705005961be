# `make images`. IMAGE_BUILD is followed by the image's name, then by the arguments of `docker build`.
IMAGE_BUILD ?= $(if $(shell command -v docker),docker,buildah) build --tag
IMAGE_BASE ?= python:3.11-slim-bookworm
IMAGE_PREFIX ?= localhost/
IMAGE_TAG ?= dev
IMAGES := image-radioscape image-radioscape-learn image-radioscape-torchserve
# Not part of `make images`, because its wheels take gigabytes.
CUDA_IMAGE := image-radioscape-cuda

.PHONY: images $(IMAGES) $(CUDA_IMAGE)
images: $(IMAGES)

$(IMAGES) $(CUDA_IMAGE): image-%: build/wheels/build.txt build/wheels/plain.txt
	BUILDAH_LAYERS=true $(IMAGE_BUILD) $(IMAGE_PREFIX)$*:$(IMAGE_TAG) \
		--build-arg BASE=$(IMAGE_BASE) --target $* --file docker/Dockerfile .

image-radioscape-learn image-radioscape-torchserve: build/wheels/learn.txt
image-radioscape-torchserve: build/wheels/torchserve.txt
$(CUDA_IMAGE): build/wheels/gpu.txt

build/wheels/%.txt: pyproject.toml constraints.txt docker/fetch-wheels | $(BIN)/pip
	docker/fetch-wheels $* $(BIN)/python -m pip
