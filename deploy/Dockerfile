# A captured model loads only under the minor version of Python that captured it. This is the one
# in NVIDIA's containers.
ARG PYTHON_IMAGE=python:3.12.12-slim-bookworm

FROM ${PYTHON_IMAGE} AS build
# The default index has the CUDA build of torch, which is several gigabytes larger.
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu
ENV PATH=/opt/offramp/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
RUN python3 -m venv /opt/offramp

COPY constraints.txt ./
RUN pip install -c constraints.txt --no-deps --index-url "$TORCH_INDEX_URL" torch

COPY pyproject.toml ./
RUN python -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
e = p['optional-dependencies']; e['server'].remove('offramp[export]'); \
print(*p['dependencies'], *e['export'], *e['server'], sep='\n')" > server.txt \
    && pip install -c constraints.txt -r server.txt

# The operator's packages may need other versions than ours, but must not replace torch.
COPY deploy/packages packages
RUN grep '^torch==' constraints.txt > torch.txt && cd packages \
    && pip install -c ../torch.txt --extra-index-url "$TORCH_INDEX_URL" \
        -r ../server.txt -r requirements.txt

# With GGUF=yes, the image's workers also make GGUF files.
ARG GGUF
COPY deploy/install-llama-cpp ./
RUN if [ -n "$GGUF" ]; then apt-get update && apt-get install --yes --no-install-recommends g++ \
    && ./install-llama-cpp; fi

COPY README.md ./
COPY client client
COPY service service
RUN pip install --no-deps .

FROM ${PYTHON_IMAGE}
RUN groupadd --gid 10001 offramp && useradd --uid 10001 --gid 10001 --home-dir /var/lib/offramp offramp \
    && install -d -o offramp -g offramp -m 700 /var/lib/offramp
COPY --from=build /opt/offramp /opt/offramp
ENV PATH=/opt/offramp/bin:$PATH \
    OFFRAMP_DATA_DIR=/var/lib/offramp \
    OFFRAMP_METRICS_LISTEN=0.0.0.0:9464
USER 10001:10001
WORKDIR /var/lib/offramp
EXPOSE 50051 8051
HEALTHCHECK --interval=5s --timeout=10s --start-period=60s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 9464); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["offramp"]
CMD ["serve"]
