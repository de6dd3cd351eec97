FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY agent agent
COPY examples examples
COPY gateway gateway
COPY trainers trainers
RUN python -m venv /opt/rolltap \
    && /opt/rolltap/bin/pip install --no-cache-dir --constraint constraints.txt '.[aws]'

FROM python:3.12-slim
RUN useradd --create-home --uid 1000 rolltap \
    && install -d -o rolltap -g rolltap /store /home/rolltap/.cache
COPY --from=build /opt/rolltap /opt/rolltap
USER 1000
ENV PATH=/opt/rolltap/bin:$PATH \
    ROLLTAP_HOST=0.0.0.0 \
    ROLLTAP_PORT=8100 \
    ROLLTAP_STORE=/store
VOLUME /store
EXPOSE 8100
HEALTHCHECK --interval=15s --timeout=5s --start-period=120s \
    CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['ROLLTAP_PORT'])); c.request('GET', '/healthz'); assert c.getresponse().status == 200"]
ENTRYPOINT ["rolltap"]
CMD ["serve"]
