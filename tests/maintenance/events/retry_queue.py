from tests.support.waiting import eventually


async def end_wait(pipeline, consumer, messages):
    """Does now what RabbitMQ would do in an hour: returns the retry queue's messages."""
    name = f"{consumer}.retry.60m"
    await eventually(lambda: pipeline.depth(name), messages)
    async with pipeline.channel() as channel:
        queue = await channel.get_queue(name)
        for _ in range(messages):
            message = await queue.get()
            await pipeline.publish(
                message.body, exchange="", key=message.routing_key, headers=message.headers
            )
            await message.ack()
