# AgentCore runs ARM64 images.
FROM --platform=linux/arm64 python:3.12-slim
WORKDIR /app
COPY requirements.txt ./
COPY vendor vendor
RUN pip install --no-cache-dir --requirement requirements.txt \
    && useradd --create-home --uid 1000 agent
COPY . .
USER 1000
# Without DOCKER_CONTAINER, app.run() listens on loopback only.
ENV DOCKER_CONTAINER=1 PYTHONUNBUFFERED=1
EXPOSE 8080
CMD ["python", "app.py"]
