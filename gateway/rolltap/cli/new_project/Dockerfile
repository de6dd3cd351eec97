# AgentCore runs ARM64 images. This is AWS's copy of Docker's, as CodeBuild often meets Docker Hub's limits.
FROM --platform=linux/arm64 public.ecr.aws/docker/library/python:3.12-slim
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
