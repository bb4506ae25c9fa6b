import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
        ('workers', '0001_initial'),
    ]

    operations = [
        migrations.CreateModel(
            name='Attachment',
            fields=[
                ('pool', models.OneToOneField(on_delete=django.db.models.deletion.CASCADE, primary_key=True, related_name='attachment', serialize=False, to='workers.pool')),
                ('source', models.JSONField()),
                ('connection', models.JSONField(default=dict)),
                ('abilities', models.JSONField(default=list)),
                ('tested_at', models.DateTimeField(null=True)),
                ('trace', models.JSONField(default=dict)),
                ('saved', models.JSONField(default=dict)),
                ('drift', models.JSONField(default=dict)),
                ('drifted_at', models.DateTimeField(null=True)),
                ('replicas', models.PositiveIntegerField(null=True)),
                ('shapes', models.JSONField(default=list)),
                ('target_read_at', models.DateTimeField(null=True)),
                ('target_error', models.TextField(blank=True)),
                ('next_watch_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('read_from', models.DateTimeField(default=django.utils.timezone.now)),
                ('read_until', models.DateTimeField(default=django.utils.timezone.now)),
                ('fresh_until', models.DateTimeField(null=True)),
                ('scrape_s', models.FloatField(default=15)),
                ('burstiness', models.JSONField(default=dict)),
                ('source_read_at', models.DateTimeField(null=True)),
                ('source_error', models.TextField(blank=True)),
                ('source_warnings', models.JSONField(default=list)),
                ('next_read_at', models.DateTimeField(default=django.utils.timezone.now)),
            ],
        ),
        migrations.CreateModel(
            name='Lease',
            fields=[
                ('name', models.CharField(max_length=600, primary_key=True, serialize=False)),
                ('holder', models.CharField(blank=True, max_length=32)),
                ('until', models.DateTimeField(default=django.utils.timezone.now)),
            ],
        ),
        migrations.CreateModel(
            name='Tuner',
            fields=[
                ('pool', models.OneToOneField(on_delete=django.db.models.deletion.CASCADE, primary_key=True, related_name='tuner', serialize=False, to='workers.pool')),
                ('mode', models.CharField(choices=[('off', 'Off'), ('advise', 'Advise'), ('approve', 'Approve'), ('auto', 'Auto')], default='approve', max_length=10)),
                ('cooldown_s', models.PositiveIntegerField(default=86400)),
                ('observe_s', models.PositiveIntegerField(default=3600)),
                ('min_requests', models.PositiveIntegerField(default=10000)),
                ('auto_hours', models.CharField(blank=True, max_length=11)),
                ('paused', models.BooleanField(default=False)),
                ('knob_written_at', models.DateTimeField(null=True)),
                ('next_review_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('next_verdict_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('reviewed_at', models.DateTimeField(null=True)),
                ('conclusion', models.TextField(blank=True)),
                ('findings', models.JSONField(default=list)),
                ('twin_error', models.FloatField(null=True)),
                ('twin_trusted', models.BooleanField(default=False)),
            ],
        ),
        migrations.CreateModel(
            name='TuningSettings',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('paused', models.BooleanField(default=False)),
                ('proposer_may_approve', models.BooleanField(default=True)),
                ('thresholds', models.JSONField(default=dict)),
            ],
        ),
        migrations.CreateModel(
            name='Change',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('knob', models.CharField(max_length=50)),
                ('from_value', models.JSONField(null=True)),
                ('to_value', models.JSONField(null=True)),
                ('state', models.CharField(choices=[('proposed', 'proposed'), ('applying', 'applying'), ('observing', 'observing'), ('kept', 'kept'), ('inconclusive', 'inconclusive'), ('rolling_back', 'rolling_back'), ('rolled_back', 'rolled_back'), ('rejected', 'rejected'), ('failed', 'failed'), ('expired', 'expired')], default='proposed', max_length=15)),
                ('summary', models.TextField()),
                ('reason', models.TextField(blank=True)),
                ('cautions', models.JSONField(default=list)),
                ('evidence', models.JSONField(default=list)),
                ('next_steps', models.JSONField(default=list)),
                ('before', models.JSONField(null=True)),
                ('predicted', models.JSONField(null=True)),
                ('measured', models.JSONField(null=True)),
                ('replayed', models.JSONField(null=True)),
                ('twin', models.JSONField(null=True)),
                ('opens_with', models.JSONField(null=True)),
                ('needs_person', models.BooleanField(default=False)),
                ('proposed_by', models.CharField(max_length=200)),
                ('approved_by', models.CharField(blank=True, max_length=200)),
                ('proposed_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('state_since', models.DateTimeField(default=django.utils.timezone.now)),
                ('applied_at', models.DateTimeField(null=True)),
                ('observed_from', models.DateTimeField(null=True)),
                ('rolled_back_at', models.DateTimeField(null=True)),
                ('after', models.ForeignKey(null=True, on_delete=django.db.models.deletion.PROTECT, related_name='+', to='tuning.change')),
                ('pool', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='changes', to='workers.pool')),
            ],
            options={
                'ordering': ['-id'],
            },
        ),
        migrations.CreateModel(
            name='Study',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('kind', models.CharField(choices=[('fix_first', 'Fix First'), ('what_if', 'What If')], max_length=10)),
                ('question', models.JSONField(default=dict)),
                ('state', models.CharField(choices=[('waiting', 'Waiting'), ('running', 'Running'), ('done', 'Done'), ('failed', 'Failed')], default='waiting', max_length=10)),
                ('progress', models.FloatField(default=0)),
                ('answer', models.JSONField(null=True)),
                ('error', models.TextField(blank=True)),
                ('asked_by', models.CharField(max_length=200)),
                ('asked_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('updated_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('pool', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='studies', to='workers.pool')),
            ],
            options={
                'ordering': ['-id'],
            },
        ),
        migrations.CreateModel(
            name='Write',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('state', models.CharField(max_length=15)),
                ('by_hand', models.BooleanField()),
                ('saved', models.JSONField()),
                ('was_serving', models.BooleanField()),
                ('started_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('failure', models.TextField(blank=True)),
                ('failed_at', models.DateTimeField(null=True)),
                ('unanswered', models.BooleanField(default=False)),
                ('sent_back', models.BooleanField(default=False)),
                ('change', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='writes', to='tuning.change')),
            ],
        ),
        migrations.AddConstraint(
            model_name='change',
            constraint=models.UniqueConstraint(condition=models.Q(('state__in', ['applying', 'observing', 'rolling_back'])), fields=('pool',), name='one_knob_at_a_time'),
        ),
        migrations.AddConstraint(
            model_name='write',
            constraint=models.UniqueConstraint(fields=('change', 'state'), name='one_write_each_way'),
        ),
    ]
