# The full image has the C compiler that mypyc needs.
FROM python:3.15 AS build
WORKDIR /source
COPY pyproject.toml constraints.txt ./
COPY worker worker
RUN python -m venv /opt/steelyard \
    && HATCH_BUILD_HOOK_ENABLE_MYPYC=1 /opt/steelyard/bin/pip install --no-cache-dir \
        --constraint constraints.txt --build-constraint constraints.txt '.[solver]'

FROM python:3.15-slim
COPY --from=build /opt/steelyard /opt/steelyard
RUN useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin steelyard \
    && install -d -o 10001 /var/cache/steelyard
# Keeps the compiled ranking kernel between the starts of a read-only container.
ENV NUMBA_CACHE_DIR=/var/cache/steelyard
VOLUME /var/cache/steelyard
ENV PATH=/opt/steelyard/bin:$PATH
USER 10001
ENTRYPOINT ["steelyard"]
CMD ["worker"]
